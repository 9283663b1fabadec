package yamlfile

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// plainText matches what no YAML 1.1 or 1.2 reader takes for anything but text,
// given that it is not one of specialWords.
var (
	plainText    = regexp.MustCompile(`^([A-Za-z/]|[0-9]+(\.[0-9]+){3}|[0-9]+[dhms])`)
	specialWords = []string{"y", "n", "yes", "no", "on", "off", "true", "false", "null"}
)

// String returns a node that every YAML reader takes for the text s.
func String(s string) *yaml.Node {
	n := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: s}
	if !plainText.MatchString(s) || slices.Contains(specialWords, strings.ToLower(s)) {
		n.Style = yaml.DoubleQuotedStyle
	}
	return n
}

// Bool returns the node true or false.
func Bool(b bool) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint(b)}
}

// Int returns a node for a number.
func Int(i int) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint(i)}
}

// Strings returns a list of texts, written on one line.
func Strings(items ...string) *yaml.Node {
	n := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
	for _, item := range items {
		n.Content = append(n.Content, String(item))
	}
	return n
}

// Set gives a key of the mapping v a new value, and keeps the comments of the old one.
func (v Value) Set(key string, value *yaml.Node) { v.SetKey(String(key), value) }

// SetKey is Set for a key that need not be text.
func (v Value) SetKey(key, value *yaml.Node) {
	n := v.edit(yaml.MappingNode)
	i := v.index(key.Value)
	if i < 0 {
		n.Content = append(n.Content, key, value)
		return
	}
	old := n.Content[i+1]
	value.HeadComment, value.LineComment, value.FootComment = old.HeadComment, old.LineComment, old.FootComment
	keepItemComments(old, value)
	n.Content[i+1] = value
}

// keepItemComments gives the items of a new list the comments that they had in the old one.
func keepItemComments(old, list *yaml.Node) {
	if old.Kind != yaml.SequenceNode || list.Kind != yaml.SequenceNode {
		return
	}
	for _, item := range list.Content {
		i := slices.IndexFunc(old.Content, func(n *yaml.Node) bool { return n.Value == item.Value })
		if i >= 0 && old.Content[i].HeadComment+old.Content[i].LineComment != "" {
			item.HeadComment, item.LineComment = old.Content[i].HeadComment, old.Content[i].LineComment
			list.Style &^= yaml.FlowStyle
		}
	}
}

// Ensure returns the value of a key of the mapping v, and adds it, empty, if it is absent.
func (v Value) Ensure(key string) Value {
	v.edit(yaml.MappingNode)
	if v.index(key) < 0 {
		v.Set(key, &yaml.Node{Kind: yaml.ScalarNode})
	}
	content, i := v.node.Content, v.index(key)
	if value := content[i+1]; len(value.Content) == 0 && content[i].LineComment == "" {
		// After "key: [] # note" grows, the note belongs on the key's line.
		content[i].LineComment, value.LineComment = value.LineComment, ""
	}
	v.file.unshare(content[i+1])
	return v.Get(key)
}

// Delete removes a key from the mapping v, if it is there.
func (v Value) Delete(key string) {
	if i := v.index(key); i >= 0 {
		n := v.edit(yaml.MappingNode)
		n.Content = slices.Delete(n.Content, i, i+2)
	}
}

// Append adds an item to the list v.
func (v Value) Append(item *yaml.Node) {
	n := v.edit(yaml.SequenceNode)
	n.Content = append(n.Content, item)
}

// AppendMapping adds an empty mapping to the list v, and returns it.
func (v Value) AppendMapping() Value {
	item := &yaml.Node{Kind: yaml.MappingNode}
	v.Append(item)
	return Value{v.file, item, v.key}
}

// DeleteItems removes items from the list v by their index. A comment above a
// removed item may be the heading of the items that follow, so it stays.
func (v Value) DeleteItems(gone map[int]bool) {
	if v.IsNull() {
		return
	}
	n := v.edit(yaml.SequenceNode)
	var kept []*yaml.Node
	var comments []string
	for i, item := range n.Content {
		if gone[i] {
			comments = append(comments, item.HeadComment, footComment(item))
			continue
		}
		item.HeadComment = joinComments(append(comments, item.HeadComment)...)
		kept, comments = append(kept, item), nil
	}
	n.Content = kept
	n.FootComment = joinComments(append(comments, n.FootComment)...)
}

// footComment returns the comment below an item, which the parser hangs on its last key.
func footComment(n *yaml.Node) string {
	if n.Kind == yaml.MappingNode && len(n.Content) > 0 {
		return joinComments(n.Content[len(n.Content)-2].FootComment, n.FootComment)
	}
	return n.FootComment
}

func joinComments(comments ...string) string {
	return strings.Join(slices.DeleteFunc(comments, func(c string) bool { return c == "" }), "\n")
}

// Len returns the number of items of a list or of keys of a mapping.
func (v Value) Len() int {
	if v.node == nil {
		return 0
	}
	n := resolve(v.node)
	if n.Kind == yaml.MappingNode {
		return len(entries(n)) / 2
	}
	return len(n.Content)
}

// edit returns v's node as a collection of the given kind that may be changed.
// The caller has read v, so it is of that kind, empty, or a list of one scalar.
func (v Value) edit(kind yaml.Kind) *yaml.Node {
	n := v.node
	v.file.unshare(n)
	if n.Kind == yaml.ScalarNode {
		if !v.IsNull() {
			n.Content = []*yaml.Node{String(n.Value)}
		}
		n.Kind, n.Tag, n.Value, n.Style = kind, "", "", 0
	}
	if n.Kind == yaml.MappingNode {
		writeMergeOut(n)
	}
	if len(n.Content) == 0 {
		n.Style = 0 // what is added to [] or {} goes on lines of its own
	}
	return n
}

// AddDocument adds a document at the end of the file, and returns its top mapping.
func (f *File) AddDocument() Value {
	root := &yaml.Node{Kind: yaml.MappingNode}
	doc := &yaml.Node{Kind: yaml.DocumentNode, Content: []*yaml.Node{root}}
	if len(f.Documents()) == 0 {
		// The comments of a file that has nothing else go above the settings.
		for _, line := range f.lines {
			if line = strings.TrimSpace(line); strings.HasPrefix(line, "#") {
				doc.HeadComment = joinComments(doc.HeadComment, line)
			}
		}
		f.docs = nil
	}
	f.docs = append(f.docs, doc)
	return Value{file: f, node: root}
}
