package yamlfile

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"
)

type sample struct {
	name     string
	lifetime Duration
	tags     []string
}

func verbatim(s string) (string, error) { return s, nil }

func readSample(text string) (s sample, err error) {
	_, root, err := ParseOne("f.yaml", []byte(text))
	if err != nil {
		return s, err
	}
	if err := CheckVersion(root); err != nil {
		return s, err
	}
	err = root.Read(Fields{
		"version":  Skip,
		"name":     Scalar(&s.name, verbatim),
		"lifetime": Scalar(&s.lifetime, ParseDuration),
		"tags":     List(&s.tags, verbatim),
	}, "name")
	return s, err
}

func TestMistakesNameTheLineAndTheCause(t *testing.T) {
	for _, c := range []struct{ text, want string }{
		{"name: a\nlifetim: 1h\n", `f.yaml:2: unknown key "lifetim": did you mean "lifetime"?`},
		{"Name: a\n", `f.yaml:1: unknown key "Name": did you mean "name"?`},
		{"name: a\nzebra: 1\n", `f.yaml:2: unknown key "zebra": the keys here are lifetime, name, tags, version`},
		{"name: a\ntags: []\nname: b\n", `f.yaml:3: "name" is given twice, first on line 1`},
		{"tags: []\n", `f.yaml:1: "name" is missing`},
		{"name:\n", `f.yaml:1: name: the value is missing`},
		{"name: [a]\n", `f.yaml:1: name: expected a single value, found a list`},
		{"name: a\ntags:\n  x: y\n", `f.yaml:3: tags: expected a list`},
		{"name: a\nlifetime: 60\n", `f.yaml:2: lifetime: "60" needs a unit: write 60s, 60m, 60h or 60d`},
		{"name:a\n", `f.yaml:1: expected "key: value" lines, found "name:a"`},
		{"name: a\ntags:\n\t- x\n", `f.yaml:3: not valid YAML: the line is indented with a tab`},
		{"name: a\ntags: 'x\n", `f.yaml:2: not valid YAML`},
		{"name: a\ntags:\n" + strings.Repeat("  - a: 1\n", 200) + "   b: 2\n" + strings.Repeat("  - a: 1\n", 200), `f.yaml:203: not valid YAML: the line does not fit those above it`},
		{"name: a\ntags: [a, b\nlifetime: 1h\n", `f.yaml:2: not valid YAML: did not find expected ',' or ']'`},
		{"name: a\ntags: *x\nlifetime: 1h\n", `f.yaml:2: not valid YAML: unknown anchor`},
		{"```yaml\nname: a\n```\n", `f.yaml:1: not valid YAML: the line is a Markdown fence`},
		{"# a\u00a0b\nname:\u00a0a\ntags: []\n", `f.yaml:2: the line has a non-breaking space`},
		{"name: a\n# caf\xe9\n", `f.yaml:2: this is not UTF-8 text`},
		{"name: a\n\x00\x00\x00", `f.yaml:2: this is not UTF-8 text`},
		{"name: a\n---\nname: b\n", `f.yaml:3: a second YAML document`},
		{"novelty: x\nversion: 2\n", `f.yaml:2: version: this release reads version 1, not "2"`},
		{"<<: a\n", `f.yaml:1: << takes "key: value" lines`},
		{"<<: {name: a}\n<<: {tags: b}\n", `f.yaml:1: << is given twice`},
		{"<<: {name: a, name: b}\n", `f.yaml:1: "name" is given twice`},
		{"name: a\n<<: {name: b}\n", `f.yaml:2: "name" is given above <<, which gives it too`},
		{"name: a\n<<: {zebra: b}\n", `f.yaml:2: unknown key "zebra"`},
		{"", `f.yaml: the file is empty`},
		{"# nothing\n---\n", `f.yaml: the file is empty`},
	} {
		if _, err := readSample(c.text); err == nil || !strings.HasPrefix(err.Error(), c.want) {
			t.Errorf("%q:\n got %v\nwant %s", c.text, err, c.want)
		}
	}
}

func TestFilesFromOtherEditorsMeanTheSame(t *testing.T) {
	const clean = "name: a\nlifetime: 7d\ntags: [x]\n"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		"\uFEFF" + clean, utf16, strings.ReplaceAll(clean, "\n", "\r\n"), "---\n" + clean + "---\n",
		`{"name": "a", "lifetime": "168h", "tags": "x"}`, "tags: [x]\nlifetime: 6d24h\nname: ' a '",
	} {
		s, err := readSample(text)
		if err != nil || s.name != "a" || s.lifetime != Duration(168*time.Hour) || !slices.Equal(s.tags, []string{"x"}) {
			t.Errorf("%q: got %+v, %v", text, s, err)
		}
	}
}

func TestNamesKeepTheirSpelling(t *testing.T) {
	for _, name := range []string{"007", "no", "1e3", "db--1", "null", "0x1f", "1.10", "2001-01-01"} {
		if s, err := readSample("name: " + name); err != nil || s.name != name {
			t.Errorf("%s: got %q, %v", name, s.name, err)
		}
	}
}

func TestFilesPastTheLimitsAreRefused(t *testing.T) {
	bomb := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 9))
	}
	for text, want := range map[string]string{
		bomb:         "aliases included",
		"a: &a [*a]": "nested more than 32 deep",
		strings.Repeat("[", 99) + strings.Repeat("]", 99): "nested more than 32 deep",
	} {
		if _, err := Parse("f.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}

	path := filepath.Join(t.TempDir(), "big.yaml")
	if err := os.WriteFile(path, make([]byte, MaxSize+1), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := ReadBytes(path); err == nil || !strings.Contains(err.Error(), "larger than 16 MiB") {
		t.Errorf("a huge file: got %v", err)
	}
}

func TestDurationsKnowDaysAndNeedAUnit(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"7d": 168 * time.Hour, "168h": 168 * time.Hour, "1d12h": 36 * time.Hour, "1.5d": 36 * time.Hour, "90s": 90 * time.Second,
	} {
		var d Duration
		if err := d.Set(text); err != nil || time.Duration(d) != want {
			t.Errorf("%s: got %v, %v", text, d, err)
		}
	}
	for _, text := range []string{"", "60", "0", "0s", "-1h", "1d-1h", "7days", "1w", "d", "1d1", "9999d2562047h"} {
		if d, err := ParseDuration(text); err == nil {
			t.Errorf("%q was read as %v", text, d)
		}
	}
}

func TestDurationsReadBackAsWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		unit := rapid.SampledFrom([]time.Duration{time.Second, time.Minute, time.Hour}).Draw(t, "unit")
		d := Duration(time.Duration(rapid.IntRange(1, 100_000).Draw(t, "count")) * unit)
		if back, err := ParseDuration(d.String()); err != nil || back != d {
			t.Fatalf("%s came back as %v, %v", d, back, err)
		}
	})
}
