package yamlfile

import (
	"errors"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Bytes returns the edited file, with the comments, blank lines, indentation
// and line ends of the original. Call it once.
func (f *File) Bytes() ([]byte, error) {
	// The encoder writes an empty document as a blank line, which kubeadm refuses.
	f.docs = slices.DeleteFunc(f.docs, func(doc *yaml.Node) bool { return Value{node: doc.Content[0]}.IsNull() })
	style := layout{lines: f.lines}
	for _, doc := range f.docs {
		style.study(doc)
		rehomeAnchors(doc, map[*yaml.Node]bool{})
		// Kubernetes takes a file that starts with a brace for strict JSON.
		if root := doc.Content[0]; root.Style&yaml.FlowStyle != 0 {
			unflow(root)
		}
	}
	walk(f.docs, func(n *yaml.Node) {
		if isMerge(n) {
			n.Tag = "" // or it is written as "!!merge <<"
		}
	})
	text, err := f.encodeFaithfully(style)
	if err != nil {
		return nil, &Error{File: f.name, Err: err}
	}
	if f.crlf {
		text = strings.ReplaceAll(text, "\n", "\r\n")
	}
	return []byte(text), nil
}

// encodeFaithfully encodes the file, parses the result, and repairs what differs. The encoder
// changes some values and drops some comments.
func (f *File) encodeFaithfully(style layout) (string, error) {
	const attempts = 8 // more than the repairs below can need
	restored := false
	for range attempts {
		text, err := style.encode(f.docs)
		if err != nil {
			return "", err
		}
		back, err := decode(strings.NewReader(text))
		var changed []*yaml.Node
		if err != nil || !compare(f.docs, back, &changed) {
			f.simplify()
			restored = false
			continue
		}
		if len(changed) > 0 {
			walk(changed, respell)
			continue
		}
		lost := f.lostComments(text)
		if len(lost) == 0 {
			return text, nil
		}
		if !restored {
			f.restore(lost)
			restored = true
			continue
		}
		for _, c := range lost {
			text += c.text + "\n"
		}
		return text, nil
	}
	return "", errors.New("the file cannot be written again without changing a value: make this edit by hand")
}

// compare reports whether got has the structure of want, and collects the scalars of want whose values differ.
func compare(want, got []*yaml.Node, changed *[]*yaml.Node) bool {
	return slices.EqualFunc(want, got, func(w, g *yaml.Node) bool {
		if w.Kind == yaml.ScalarNode && (w.Value != g.Value || w.ShortTag() != g.ShortTag()) {
			*changed = append(*changed, w)
		}
		return w.Kind == g.Kind && compare(w.Content, g.Content, changed)
	})
}

// respell gives a scalar the next plainer spelling.
func respell(n *yaml.Node) {
	switch {
	case n.ShortTag() == "!!null":
		n.Value = "null"
	case n.Style&yaml.FoldedStyle != 0:
		n.Style = n.Style&yaml.TaggedStyle | yaml.LiteralStyle
	default:
		n.Style = n.Style&yaml.TaggedStyle | yaml.DoubleQuotedStyle
	}
}

// simplify takes away what can make the encoder write broken YAML: comments at the end
// of a line or within brackets, which restore then puts on lines of their own, and text of several lines.
func (f *File) simplify() {
	walk(f.docs, func(n *yaml.Node) {
		n.LineComment = ""
		if n.Style&yaml.FlowStyle != 0 {
			walk(n.Content, func(inner *yaml.Node) { inner.HeadComment, inner.FootComment = "", "" })
		}
		if strings.Contains(n.Value, "\n") || n.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 {
			n.Style = n.Style&yaml.TaggedStyle | yaml.DoubleQuotedStyle
		}
	})
}
