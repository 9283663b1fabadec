package yamlfile

import (
	"bytes"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The encoder drops blank lines but keeps comments, so blankMark stands in for
// each of them until the text is written.
const blankMark = "#\uE000blank"

var blankRuns = regexp.MustCompile(`\n+(?: *` + blankMark + `\n+)+`)

// layout is how the author of a file laid it out.
type layout struct {
	lines      []string
	indent     int
	flushLists int // how many more lists start under their key than indented from it
}

// study notes the layout of n, and marks the blank lines inside it.
func (l *layout) study(n *yaml.Node) {
	if n.Style&yaml.FlowStyle != 0 {
		return
	}
	for i, child := range n.Content {
		isKey := n.Kind == yaml.MappingNode && i%2 == 0
		if isKey {
			l.noteIndent(child, n.Content[i+1])
		}
		if i > 0 && (isKey || n.Kind == yaml.SequenceNode) && l.followsBlankLine(child) {
			child.HeadComment = joinComments(blankMark, child.HeadComment)
		}
		l.study(child)
	}
}

func (l *layout) noteIndent(key, value *yaml.Node) {
	if key.Line == 0 || value.Line <= key.Line || value.Style&yaml.FlowStyle != 0 {
		return
	}
	switch {
	case value.Kind == yaml.MappingNode && l.indent == 0:
		l.indent = value.Column - key.Column
	case value.Kind == yaml.SequenceNode && value.Column == key.Column:
		l.flushLists++
	case value.Kind == yaml.SequenceNode:
		l.flushLists--
	}
}

// followsBlankLine reports whether there was a blank line above n and its comment.
func (l *layout) followsBlankLine(n *yaml.Node) bool {
	above := n.Line - 2
	if n.HeadComment != "" {
		above -= strings.Count(n.HeadComment, "\n") + 1
	}
	return above >= 0 && above < len(l.lines) && strings.TrimSpace(l.lines[above]) == ""
}

func unflow(n *yaml.Node) {
	n.Style &^= yaml.FlowStyle
	for _, child := range n.Content {
		unflow(child)
	}
}

func isBlank(doc *yaml.Node) bool {
	root := doc.Content[0]
	return Value{node: root}.IsNull() && joinComments(doc.HeadComment, doc.FootComment, root.HeadComment, root.LineComment, root.FootComment) == ""
}

// Bytes returns the edited file, with the comments, blank lines, indentation
// and line ends of the original. Call it once.
func (f *File) Bytes() ([]byte, error) {
	var out bytes.Buffer
	if len(f.lines) > 0 && strings.TrimSpace(f.lines[0]) == "---" {
		out.WriteString("---\n")
	}
	encoder := yaml.NewEncoder(&out)
	// The encoder writes an empty document as a blank line, which kubeadm refuses.
	f.docs = slices.DeleteFunc(f.docs, isBlank)
	style := layout{lines: f.lines}
	for _, doc := range f.docs {
		style.study(doc)
		rehomeAnchors(doc, map[*yaml.Node]bool{})
		// Kubernetes takes a file that starts with a brace for strict JSON.
		if root := doc.Content[0]; root.Style&yaml.FlowStyle != 0 {
			unflow(root)
		}
	}
	encoder.SetIndent(max(style.indent, 2))
	if style.flushLists > 0 {
		encoder.CompactSeqIndent()
	}
	for _, doc := range f.docs {
		if err := encoder.Encode(doc); err != nil {
			return nil, &Error{File: f.name, Err: err}
		}
	}
	if err := encoder.Close(); err != nil {
		return nil, &Error{File: f.name, Err: err}
	}
	data := blankRuns.ReplaceAll(out.Bytes(), []byte("\n\n"))
	if f.crlf {
		data = bytes.ReplaceAll(data, []byte("\n"), []byte("\r\n"))
	}
	return data, nil
}
