package yamlfile

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
	"pgregory.net/rapid"
)

func edited(t rapid.TB, text string, change func(root Value)) string {
	t.Helper()
	file, err := Parse("f.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	change(file.Documents()[0])
	data, err := file.Bytes()
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestAnEditChangesOnlyItsOwnLines(t *testing.T) {
	const indented = `# Top.

# About a.
a: 007 # octal?

b:
  # About c.
  c: 'quoted'
  d: [x, y]
  # Below d.

list:
  # First.
  - e: 1
    f: 2

  # Second,

  # in two parts.
  - e: 3 # three
script: |
  one

  two

z: old # stays

# The end.
`
	for name, text := range map[string]string{
		"indented lists": indented,
		"CRLF":           strings.ReplaceAll(indented, "\n", "\r\n"),
		"flush lists":    "---\na:\n  list:\n  - x: 1\n    w: 2\n  - x: 2\nz: old\n",
		"four spaces":    "a:\n    b:\n        c: 1\nz: old\n",
		"documents":      "z: old\n---\n# Second.\nb: 1\n",
	} {
		got := edited(t, text, func(root Value) { root.Set("z", String("new")) })
		if want := strings.Replace(text, "old", "new", 1); got != want {
			t.Errorf("%s: got\n%s\nwant\n%s", name, got, want)
		}
	}
}

func TestEditsOfLists(t *testing.T) {
	add := func(root Value) { root.Ensure("l").Append(String("c")) }
	drop := func(i int) func(Value) {
		return func(root Value) { root.Get("l").DeleteItems(map[int]bool{i: true}) }
	}
	for _, c := range []struct {
		name, text string
		change     func(Value)
		want       string
	}{
		{"an absent list is made", "a: 1\n", add, "a: 1\nl:\n  - c\n"},
		{"an empty list keeps its comment", "l: [] # none\n", add, "l: # none\n  - c\n"},
		{"so does an empty value", "l: # none\n", add, "l: # none\n  - c\n"},
		{"a single value becomes a list", "l: b\n", add, "l:\n  - b\n  - c\n"},
		{"a heading outlives its first item", "l:\n  # Rack 1\n  - a: 1\n  - a: 2\n", drop(0), "l:\n  # Rack 1\n  - a: 2\n"},
		{"and its last", "l:\n  - a: 1\n  # Rack 2\n  - a: 2\n", drop(1), "l:\n  - a: 1\n\n# Rack 2\n"},
		{"and the whole list", "l:\n  # Rack 1\n  - a: 1\nm: 1\n", drop(0), "l: []\n# Rack 1\n\nm: 1\n"},
		{"JSON becomes YAML", `{"l": ["b"]}`, add, "\"l\":\n  - \"b\"\n  - c\n"},
		{"an empty document goes", "l: [b]\n---\n", add, "l: [b, c]\n"},
		{"an alias is changed alone", "k: &x [b]\nl: *x\n", add, "k: &x [b]\nl: [b, c]\n"},
		{"so is an anchor", "l: &x [b]\nk: *x\n", add, "l: [b, c]\nk: [b]\n"},
		{"a removed anchor moves to its alias", "l:\n  - &x [b]\n  - *x\n  - *x\n", drop(0), "l:\n  - &x [b]\n  - *x\n"},
	} {
		if got := edited(t, c.text, c.change); got != c.want {
			t.Errorf("%s: got\n%s\nwant\n%s", c.name, got, c.want)
		}
	}
}

func TestWrittenTextStaysText(t *testing.T) {
	tricky := []string{"007", "no", "N", "1e3", "null", "~", "1:30", "2001-01-01", "a: b", "a #b", "a\nb: c", "*a", "\x1b[2J"}
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.OneOf(rapid.SampledFrom(tricky), rapid.String()).Draw(t, "text")
		out := edited(t, "a: 1\n", func(root Value) { root.Set("a", String(text)) })
		var back map[string]any
		if err := yaml.Unmarshal([]byte(out), &back); err != nil || len(back) != 1 || back["a"] != text {
			t.Fatalf("%q was written as %q, and read as %v, %v", text, out, back, err)
		}
	})
	// Readers of YAML 1.1, such as Ansible's, would take these for booleans and numbers.
	for _, text := range []string{"no", "On", "007", "1:30"} {
		if out := edited(t, "a: 1\n", func(root Value) { root.Set("a", String(text)) }); out != `a: "`+text+"\"\n" {
			t.Errorf("%s was written as %s", text, out)
		}
	}
}

func TestUpdateKeepsTheModeAndTheSymlink(t *testing.T) {
	target, link := filepath.Join(t.TempDir(), "in-git.yaml"), filepath.Join(t.TempDir(), "policy.yaml")
	if err := errors.Join(os.WriteFile(target, []byte("a"), 0o600), os.Symlink(target, link)); err != nil {
		t.Fatal(err)
	}
	grow := func(old []byte, _ bool) ([]byte, error) { return append(old, 'b'), nil }
	if err := Update(link, 0o644, grow); err != nil {
		t.Fatal(err)
	}
	if data, err := os.ReadFile(target); err != nil || string(data) != "ab" {
		t.Errorf("the target holds %q, %v", data, err)
	}
	if info, err := os.Stat(link); err != nil || info.Mode() != 0o600 {
		t.Errorf("the mode is now %v, %v", info.Mode(), err)
	}

	if err := os.Remove(target); err != nil {
		t.Fatal(err)
	}
	if err := Update(link, 0o644, grow); err == nil {
		t.Error("a dangling symlink was replaced")
	}
}
