// Package doctest reads the manual for the tests that check and follow its examples.
package doctest

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode"
)

// Checkout is the project's folder, seen from the tests of a package two levels below it.
const Checkout = "../.."

// Page is one Markdown file.
type Page struct {
	// Path is relative to Checkout.
	Path   string
	Blocks []Block
	// Prose is the text with the lines of its code blocks left empty.
	Prose   string
	Anchors []string
}

// Block is a fenced code block, without the indentation of its fence.
type Block struct {
	Place
	// Language is all that follows the opening fence.
	Language, Text string
	// Anchor is that of the last heading above it.
	Anchor string
}

// Place is a line of a page.
type Place struct {
	Path string
	Line int
}

func (p Place) String() string { return fmt.Sprintf("%s:%d", p.Path, p.Line) }

// Pages returns the README, the changelog and every page of the manual.
func Pages(t testing.TB) []Page {
	t.Helper()
	files, _ := filepath.Glob(Checkout + "/docs/*/*.md") // the pattern is valid
	if len(files) == 0 {
		t.Fatal("found no page")
	}
	pages := []Page{Read(t, "README.md"), Read(t, "CHANGELOG.md")}
	for _, file := range files {
		pages = append(pages, Read(t, strings.TrimPrefix(file, Checkout+"/")))
	}
	return pages
}

// Read returns the page at a path such as docs/how-to/nodes.md.
func Read(t testing.TB, path string) Page {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(Checkout, path))
	if err != nil {
		t.Fatal(err)
	}
	return parse(path, string(text))
}

var (
	fence   = regexp.MustCompile("^( *)```(.*)$")
	heading = regexp.MustCompile(`^#+ (.+)$`)
)

func parse(path, text string) Page {
	page := Page{Path: path}
	var open *Block
	var indent, anchor string
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		mark := fence.FindStringSubmatch(line)
		switch {
		case mark != nil && open == nil:
			indent, open = mark[1], &Block{Place: Place{path, i + 1}, Language: mark[2], Anchor: anchor}
		case mark != nil:
			page.Blocks, open = append(page.Blocks, *open), nil
		case open != nil:
			open.Text += strings.TrimPrefix(line, indent) + "\n"
		default:
			if title := heading.FindStringSubmatch(line); title != nil {
				anchor = anchorOf(title[1])
				page.Anchors = append(page.Anchors, anchor)
			}
			continue
		}
		lines[i] = ""
	}
	page.Prose = strings.Join(lines, "\n")
	return page
}

// anchorOf is GitHub's rule.
func anchorOf(title string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == ' ':
			return '-'
		case r == '-' || r == '_' || unicode.IsLetter(r) || unicode.IsDigit(r):
			return unicode.ToLower(r)
		}
		return -1
	}, title)
}

// Under returns the blocks directly under these headings, each of which must have one.
func (p Page) Under(t testing.TB, anchors ...string) (blocks []Block) {
	t.Helper()
	for _, anchor := range anchors {
		found := slices.DeleteFunc(slices.Clone(p.Blocks), func(b Block) bool { return b.Anchor != anchor })
		if len(found) == 0 {
			t.Fatalf("%s#%s has no code block", p.Path, anchor)
		}
		blocks = append(blocks, found...)
	}
	return blocks
}

// Match is what the one group of a pattern found in a page's prose.
type Match struct {
	Place
	Text string
}

// Find searches the prose with a pattern that has one group.
func (p Page) Find(pattern *regexp.Regexp) (found []Match) {
	for _, at := range pattern.FindAllStringSubmatchIndex(p.Prose, -1) {
		found = append(found, Match{Place{p.Path, 1 + strings.Count(p.Prose[:at[2]], "\n")}, p.Prose[at[2]:at[3]]})
	}
	return found
}
