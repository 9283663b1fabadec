package yamlfile

import (
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The YAML library drops comments in some places: in an empty list or document, after
// "[" or an anchor, and around a key that is deleted. This file finds them and puts them back.

type comment struct {
	line int
	text string
}

// hashSigns yields the position of each "#" in a line that may start a comment, and the text from there.
func hashSigns(line string) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		line = strings.TrimRight(line, " \t")
		for i := range len(line) {
			if line[i] == '#' && (i == 0 || line[i-1] == ' ' || line[i-1] == '\t') && !yield(i, line[i:]) {
				return
			}
		}
	}
}

// walk calls visit for every node, in the order of the file.
func walk(nodes []*yaml.Node, visit func(*yaml.Node)) {
	for _, n := range nodes {
		visit(n)
		walk(n.Content, visit)
	}
}

// A probe is put after a "#". If it then shows up in a value, that "#" starts no comment.
const probeFormat = "\uE001%d\uE001"

var probes = regexp.MustCompile("\uE001([0-9]+)\uE001")

// lostComments returns the file's comments that output lacks, except those at the end of a line that an edit removed.
func (f *File) lostComments(output string) []comment {
	written := map[string]int{}
	for _, line := range splitLines(output) {
		for _, text := range hashSigns(line) {
			written[text]++
		}
	}
	var missing []comment
	var probed strings.Builder
	for i, line := range f.lines {
		copied := 0
		for at, text := range hashSigns(line) {
			if written[text]--; written[text] < 0 {
				fmt.Fprintf(&probed, "%s"+probeFormat, line[copied:at+1], len(missing))
				missing, copied = append(missing, comment{i + 1, text}), at+1
			}
		}
		probed.WriteString(line[copied:] + "\n")
	}
	if len(missing) == 0 {
		return nil
	}

	original, _ := decode(strings.NewReader(probed.String())) // without it, too much is kept, which does no harm
	inValue, removedLine := map[int]bool{}, map[int]bool{}
	walk(original, func(n *yaml.Node) {
		for _, probe := range probes.FindAllStringSubmatch(n.Value, -1) {
			i, _ := strconv.Atoi(probe[1])
			inValue[i] = true
		}
		if n.Value != "" {
			removedLine[n.Line] = true
		}
	})
	walk(f.docs, func(n *yaml.Node) {
		if n.Value != "" {
			delete(removedLine, n.Line)
		}
	})
	var lost []comment
	for i, c := range missing {
		if !inValue[i] && !removedLine[c.line] {
			lost = append(lost, c)
		}
	}
	return slices.CompactFunc(lost, func(a, b comment) bool { return a.line == b.line })
}

// restore puts each comment above the key or item that followed it, or else at the end of its document.
func (f *File) restore(lost []comment) {
	var starts []*yaml.Node
	for _, doc := range f.docs {
		starts = appendLineStarts(starts, doc)
	}
	slices.SortStableFunc(starts, func(a, b *yaml.Node) int { return a.Line - b.Line })
	for _, c := range slices.Backward(lost) {
		next := slices.IndexFunc(f.docs[1:], func(doc *yaml.Node) bool { return doc.Line > c.line || doc.Line == 0 }) // an added one has no line
		doc := f.docs[len(f.docs)-1]
		if next >= 0 {
			doc = f.docs[next]
		}
		i, _ := slices.BinarySearchFunc(starts, c.line, func(n *yaml.Node, line int) int { return n.Line - line })
		if i < len(starts) && (next < 0 || f.docs[next+1].Line == 0 || starts[i].Line < f.docs[next+1].Line) {
			starts[i].HeadComment = joinComments(c.text, starts[i].HeadComment)
		} else {
			doc.FootComment = joinComments(c.text, doc.FootComment)
		}
	}
}

// appendLineStarts appends the keys and items below n that are written on lines of their own.
func appendLineStarts(starts []*yaml.Node, n *yaml.Node) []*yaml.Node {
	if n.Style&yaml.FlowStyle != 0 {
		return starts
	}
	for i, child := range n.Content {
		if n.Kind == yaml.SequenceNode || n.Kind == yaml.MappingNode && i%2 == 0 {
			starts = append(starts, child)
		}
		starts = appendLineStarts(starts, child)
	}
	return starts
}
