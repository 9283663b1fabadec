package policy

import (
	"bytes"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

// Rows returns the lines that enrolling would add under "nodes:".
func Rows(nodes []Node) ([]byte, error) {
	if err := CheckNodes(nodes); err != nil {
		return nil, err
	}
	file, err := yamlfile.Parse("", []byte("nodes: []\n"))
	if err != nil {
		return nil, err
	}
	var e Editor
	list := file.Documents()[0].Get("nodes")
	for _, n := range nodes {
		e.writeNode(list.AppendMapping(), Node{}, n)
	}
	text, err := file.Bytes()
	_, rows, _ := bytes.Cut(text, []byte("\n"))
	return rows, err
}
