package yamlfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"
	"pgregory.net/rapid"
)

func testFile(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// meaning returns the documents that are not empty, as the library itself reads them.
func meaning(text string) (docs []map[string]any, err error) {
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var doc map[string]any
		if err := decoder.Decode(&doc); errors.Is(err, io.EOF) {
			return docs, nil
		} else if err != nil {
			return nil, err
		}
		if doc != nil {
			docs = append(docs, doc)
		}
	}
}

// addKey adds a key to the first document, and fails if any other value changes.
func addKey(t rapid.TB, text string) string {
	t.Helper()
	want, err := meaning(text)
	if err != nil {
		t.Fatal(err)
	}
	want[0]["added"] = "x"
	out := edited(t, text, func(root Value) { root.Set("added", String("x")) })
	if got, err := meaning(out); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("%q became %q:\n got %q, %v\nwant %q", text, out, got, err, want)
	}
	return out
}

func TestAnEditChangesNoOtherValue(t *testing.T) {
	if out := addKey(t, testFile(t, "folded-scalar.yaml")); !strings.Contains(out, "  <<: *e\n") || !strings.Contains(out, "y: |+\n") {
		t.Errorf("the merge key or the block is spelt another way:\n%s", out)
	}
	for _, text := range []string{
		"a: {b: , c}\n", "{a: , b: [~]}", "a: |+\n  x\n\n\n\nb: 1\n", "a: >+\n  x\n\nb: 1\n", "a: 'x\n\n  y'\n\nb: x\n\n  y\n",
		"# Top.\ra: 1\r\rb: 2 # two\r", "# Top.\u2028a: 1\nb: 2\n",
	} {
		addKey(t, text)
	}
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.SampledFrom([]string{"a: ", "m:\n    a: ", "m:\n    n: 1\nl:\n  - ", "l:\n- a: "}).Draw(t, "place") +
			rapid.SampledFrom([]string{"|", "|+", "|-", ">", ">+", ">-", "|2", ">2+"}).Draw(t, "header") + "\n"
		for _, line := range rapid.SliceOfN(rapid.SampledFrom([]string{"", "one two", "  indented", "\ttab", "# text", "end "}), 0, 5).Draw(t, "lines") {
			if line != "" {
				text += "      " + line
			}
			text += "\n"
		}
		text += rapid.SampledFrom([]string{"", "z: 1\n", "\n# About z.\nz: 1\n", "---\nz: 1\n"}).Draw(t, "rest")
		if _, err := meaning(text); err != nil {
			t.Skip("not YAML")
		}
		addKey(t, text)
	})
}

func TestAnEditKeepsACommentWhereverItIs(t *testing.T) {
	out := edited(t, testFile(t, "lost-comment.yaml"), func(root Value) { root.Ensure("nodes").AppendMapping().Set("name", String("a")) })
	for _, comment := range []string{"# none yet\n# really\n", "# trailing doc\n"} {
		if strings.Count(out, comment) != 1 {
			t.Errorf("%q is not there once:\n%s", comment, out)
		}
	}

	lines := strings.Split("---\na: &x\n  b: 'not # one'\nempty:\nflow: [\n  1,\n  {c: 2},\n  ]\nalias: *x\nnone: []\nlist:\n-\n  d: 1\n- - e\n-\nlast:\n...\n---\n---\nf:\n  g\n---", "\n")
	for i, line := range lines {
		for _, with := range []string{line + " # note", "# note\n" + line, line + "\n    # note", line + "\n\n# note\n"} {
			text := strings.Join(slices.Replace(slices.Clone(lines), i, i+1, with), "\n") + "\n"
			if out := addKey(t, text); strings.Count(out, "# note") != 1 || strings.Count(out, "# one") != 1 {
				t.Errorf("%q in line %d became:\n%s", with, i+1, out)
			}
		}
	}
}

func TestOnlyTheCommentOnARemovedLineGoesWithIt(t *testing.T) {
	for _, c := range []struct {
		text   string
		change func(Value)
		want   string
	}{
		{"a: 1\n# Section.\nb: 2 # two\nc: 3\n", func(root Value) { root.Delete("b") }, "a: 1\n# Section.\nc: 3\n"},
		{"l:\n  - a # eth0\n  - b # eth1\n", func(root Value) { root.Set("l", Strings("a", "c")) }, "l:\n  - a # eth0\n  - c\n"},
	} {
		if got := edited(t, c.text, c.change); got != c.want {
			t.Errorf("got\n%s\nwant\n%s", got, c.want)
		}
	}
}

func TestMergedKeysAreReadAndEditedAsTheMappingsOwn(t *testing.T) {
	const text = "p: &p {a: p, b: p}\nq: &q {<<: {d: q}, b: q, c: q}\nm:\n  <<: [*p, *q]\n  a: own\n"
	_, root, err := ParseOne("f.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	var pairs []string
	err = root.Get("m").Pairs(func(key, value Value) error {
		pairs = append(pairs, key.String()+"="+value.String())
		return nil
	})
	if slices.Sort(pairs); err != nil || fmt.Sprint(pairs) != "[a=own b=p c=q d=q]" || root.Get("m").Get("d").String() != "q" || root.Get("m").Len() != 4 {
		t.Errorf("got %v, %v", pairs, err)
	}
	for want, change := range map[string]func(Value){
		"map[m:map[a:own b:new c:q d:q] p:map[a:p b:p] q:map[b:q c:q d:q]]": func(root Value) { root.Ensure("m").Set("b", String("new")) },
		"map[m:map[b:p c:q d:q] p:map[a:p b:p] q:map[b:q c:q d:q]]":         func(root Value) { root.Ensure("m").Delete("a") },
		"map[m:map[a:own b:p c:q d:q] p:map[a:p b:new] q:map[b:q c:q d:q]]": func(root Value) { root.Ensure("p").Set("b", String("new")) },
		"map[m:map[a:own b:p c:q d:q] p:map[a:p b:p]]":                      func(root Value) { root.Delete("q") },
	} {
		if got, err := meaning(edited(t, text, change)); err != nil || fmt.Sprint(got[0]) != want {
			t.Errorf("got %v, %v\nwant %s", got, err, want)
		}
	}
}

func TestTooManyValuesAreRefusedBeforeTheyFillTheMemory(t *testing.T) {
	for _, c := range [][2]string{{"nodes: [", "a,"}, {"nodes:\n", "- a\n"}, {"nodes:\r", "-\r"}, {"", "a:\n"}, {"", "\n"}, {"", "\r"}, {"", "#\n"}, {"", "---\n"}, {"", "- - - - - - - a\n"}} {
		data := []byte(c[0] + strings.Repeat(c[1], (MaxSize-len(c[0]))/len(c[1])))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Parse("f.yaml", data)
		runtime.ReadMemStats(&after)
		if used := after.TotalAlloc - before.TotalAlloc; err == nil || !strings.Contains(err.Error(), "more than 2000000") || used > 3*MaxSize {
			t.Errorf("%q: got %v, with %d MiB", c[1], err, used>>20)
		}
	}
}

func TestUpdateReplacesNothingButAPlainFile(t *testing.T) {
	dir := t.TempDir()
	pipe, link := filepath.Join(dir, "pipe"), filepath.Join(dir, "link")
	if err := errors.Join(syscall.Mkfifo(pipe, 0o600), os.Symlink(pipe, link)); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{pipe, link} {
		err := Update(path, 0o644, func([]byte, bool) ([]byte, error) { return []byte("a"), nil })
		if err == nil || !strings.Contains(err.Error(), "not a plain file") {
			t.Errorf("%s: got %v", path, err)
		}
	}
}
