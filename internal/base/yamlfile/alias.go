package yamlfile

import "go.yaml.in/yaml/v3"

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// unshare makes sure that changing n changes no other place in the file.
func (f *File) unshare(n *yaml.Node) {
	if n.Kind == yaml.AliasNode {
		expand(n)
	}
	if n.Anchor != "" {
		for _, doc := range f.docs {
			expandAliasesOf(n, doc)
		}
		n.Anchor = ""
	}
}

func expandAliasesOf(target, n *yaml.Node) {
	if n.Alias == target {
		expand(n)
	}
	for _, child := range n.Content {
		expandAliasesOf(target, child)
	}
}

// rehomeAnchors writes a value out at its first alias, if an edit removed its anchor.
func rehomeAnchors(n *yaml.Node, written map[*yaml.Node]bool) {
	if target := n.Alias; target != nil && !written[target] {
		expand(n)
		n.Anchor, written[target] = target.Anchor, true
	} else if n.Anchor != "" {
		written[n] = true
	}
	for _, child := range n.Content {
		rehomeAnchors(child, written)
	}
}

// expand turns an alias into a copy of what it stands for.
func expand(alias *yaml.Node) {
	c := clone(alias.Alias)
	alias.Kind, alias.Style, alias.Tag, alias.Value, alias.Content, alias.Alias = c.Kind, c.Style, c.Tag, c.Value, c.Content, nil
}

func clone(n *yaml.Node) *yaml.Node {
	c := &yaml.Node{Kind: n.Kind, Style: n.Style, Tag: n.Tag, Value: n.Value, Alias: n.Alias}
	for _, child := range n.Content {
		c.Content = append(c.Content, clone(child))
	}
	return c
}
