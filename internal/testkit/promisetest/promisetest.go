// Package promisetest holds the code to what releases have promised, which
// test/promises/testdata records. docs/develop/contributing.md has the rules.
package promisetest

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
)

const testdata = "test/promises/testdata"

// recording is set by `make promises`.
func recording() bool { return os.Getenv("SPIRELET_RECORD") != "" }

// Keep fails the test for each line of a list that is no longer offered.
// Additions pass. Recording adds them to the list, and never takes a line out.
func Keep(t *testing.T, list string, offered []string) {
	t.Helper()
	path := filepath.Join(testdata, list)
	promised := strings.FieldsFunc(read(t, path), func(r rune) bool { return r == '\n' })
	for _, line := range promised {
		if !slices.Contains(offered, line) {
			t.Errorf("%s promises what is gone or has changed:\n%s", path, line)
		}
	}
	if recording() && !t.Failed() {
		slices.Sort(offered)
		write(t, path, strings.Join(slices.Compact(offered), "\n")+"\n")
	} else if len(promised) == 0 {
		t.Errorf("%s is empty", path)
	}
}

// document checks one section of a page in the manual. Recording writes it.
func document(t *testing.T, page, title, body string) {
	t.Helper()
	text, heading := read(t, page), "\n## "+title+"\n"
	before, rest, _ := strings.Cut(text, heading)
	want := before + heading + "\n" + body
	if next := strings.Index(rest, "\n## "); next >= 0 {
		want += rest[next:]
	}
	switch {
	case want == text || t.Failed():
	case recording():
		write(t, page, want)
	default:
		t.Errorf("%q in %s is out of date: run `make promises`", title, page)
	}
}

// Sample returns a copy of a frozen folder, such as "v1/node".
func Sample(t *testing.T, folder string) layout.Root {
	t.Helper()
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(inModule(t, filepath.Join(testdata, folder)))))
	return layout.Root(dir)
}

func inModule(t *testing.T, path string) string {
	dir, err := os.Getwd()
	must(t, err)
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return filepath.Join(dir, path)
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(inModule(t, path))
	must(t, err)
	return string(data)
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must(t, os.WriteFile(inModule(t, path), []byte(text), 0o644))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// cell keeps text from being taken for Markdown, or for the end of a table's cell.
var cell = strings.NewReplacer("|", `\|`, "<", `\<`, "*", `\*`, "~", `\~`).Replace
