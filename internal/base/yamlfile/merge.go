package yamlfile

import (
	"slices"

	"go.yaml.in/yaml/v3"
)

func isMerge(key *yaml.Node) bool { return key.Value == "<<" && key.ShortTag() == "!!merge" }

// mergeIndex returns the position of "<<" in the content of a mapping, or -1.
func mergeIndex(n *yaml.Node) int {
	for i := 0; i < len(n.Content); i += 2 {
		if isMerge(n.Content[i]) {
			return i
		}
	}
	return -1
}

// mergeSources returns what the value of "<<" names: one mapping, or a list of them.
func mergeSources(value *yaml.Node) []*yaml.Node {
	if value.Kind == yaml.SequenceNode {
		return value.Content
	}
	return []*yaml.Node{value}
}

// mergedPairs returns the keys and values that the merge key at n.Content[at] adds
// to n. The mapping's own keys win, and then those of the earlier source.
func mergedPairs(n *yaml.Node, at int) (added []*yaml.Node) {
	taken := map[string]bool{}
	for pair := range slices.Chunk(n.Content, 2) {
		taken[resolve(pair[0]).Value] = true
	}
	for _, source := range mergeSources(n.Content[at+1]) {
		if source = resolve(source); source.Kind != yaml.MappingNode {
			continue // checkMerge refuses it
		}
		for pair := range slices.Chunk(entries(source), 2) {
			if key := resolve(pair[0]).Value; !taken[key] {
				taken[key], added = true, append(added, pair...)
			}
		}
	}
	return added
}

// entries returns the keys and values of a mapping, with what it merges in place of its merge key.
func entries(n *yaml.Node) []*yaml.Node {
	at := mergeIndex(n)
	if at < 0 {
		return n.Content
	}
	return slices.Concat(n.Content[:at], mergedPairs(n, at), n.Content[at+2:])
}

// writeMergeOut gives a mapping its own copy of what it merges. A merged key cannot be
// deleted otherwise, and kubeadm's strict reader takes one that is overridden for a doubled key.
func writeMergeOut(n *yaml.Node) {
	at := mergeIndex(n)
	if at < 0 {
		return
	}
	added := mergedPairs(n, at)
	for i := range added {
		added[i] = clone(added[i])
	}
	if len(added) > 0 {
		added[0].Line, added[0].HeadComment = n.Content[at].Line, n.Content[at].HeadComment
	}
	n.Content = slices.Concat(n.Content[:at], added, n.Content[at+2:])
}

// checkMerge refuses a merge key of the mapping v that YAML readers do not all read alike.
func (v Value) checkMerge() error {
	n := resolve(v.node)
	at := mergeIndex(n)
	if at < 0 {
		return nil
	}
	key := Value{v.file, n.Content[at], v.key}
	if mergeIndex(&yaml.Node{Content: n.Content[at+2:]}) >= 0 {
		return key.Errorf("<< is given twice: write <<: [*first, *second]")
	}
	above := map[string]bool{}
	for pair := range slices.Chunk(n.Content[:at], 2) {
		above[resolve(pair[0]).Value] = true
	}
	for _, source := range mergeSources(n.Content[at+1]) {
		if resolve(source).Kind != yaml.MappingNode {
			return key.Errorf("<< takes \"key: value\" lines, such as those of an *alias, not %s", describe(resolve(source)))
		}
		err := Value{v.file, source, v.key}.Pairs(func(_, value Value) error {
			// kubeadm lets the later one win, and the YAML specification the mapping's own.
			if above[value.key] {
				return key.Errorf("%q is given above <<, which gives it too: put << first", value.key)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
