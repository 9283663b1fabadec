package yamlfile

import (
	"regexp"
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

// encode writes documents in this layout.
func (l *layout) encode(docs []*yaml.Node) (string, error) {
	var out strings.Builder
	if len(l.lines) > 0 && strings.TrimSpace(l.lines[0]) == "---" {
		out.WriteString("---\n")
	}
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(max(l.indent, 2))
	if l.flushLists > 0 {
		encoder.CompactSeqIndent()
	}
	for _, doc := range docs {
		if err := encoder.Encode(doc); err != nil {
			return "", err
		}
	}
	err := encoder.Close()
	return blankRuns.ReplaceAllString(out.String(), "\n\n"), err
}
