package docs

import (
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/doctest"
)

var link = regexp.MustCompile(`\]\(([^)]+)\)`)

func TestEveryRelativeLinkAndAnchorResolves(t *testing.T) {
	for _, page := range doctest.Pages(t) {
		for _, found := range page.Find(link) {
			if strings.HasPrefix(found.Text, "https://") {
				continue
			}
			file, anchor, _ := strings.Cut(found.Text, "#")
			target := page.Path
			if file != "" {
				target = path.Join(path.Dir(page.Path), file)
			}
			if _, err := os.Stat(path.Join(doctest.Checkout, target)); err != nil {
				t.Errorf("%s: there is no %s", found.Place, target)
			} else if anchor != "" && !slices.Contains(doctest.Read(t, target).Anchors, anchor) {
				t.Errorf("%s: %s has no heading #%s", found.Place, target, anchor)
			}
		}
	}
}

func TestTheREADMELinksToEveryPage(t *testing.T) {
	readme := doctest.Read(t, "README.md")
	for _, page := range doctest.Pages(t) {
		if page.Path != readme.Path && !strings.Contains(readme.Prose, "]("+page.Path+")") {
			t.Errorf("the README has no link to %s", page.Path)
		}
	}
}

func TestEveryPageThatTheSourceNamesExists(t *testing.T) {
	var source string
	for _, files := range []string{"cmd/*/*.go", "internal/*/*.go", "internal/*/*/*.go", "internal/*/*/*/*.go", "deploy/*/*.yaml", "deploy/*/*/*.yaml"} {
		source += read(t, files)
	}
	for _, page := range find(t, `\b(docs/[\w/-]+\.md)`, source) {
		if _, err := os.Stat(path.Join(doctest.Checkout, page)); err != nil {
			t.Error(err)
		}
	}
}
