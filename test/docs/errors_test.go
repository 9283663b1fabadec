// Package docs holds the manual to the source.
package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

const (
	codeConstant = `\bCode\w+\s+= "([^"]+)"`
	doctorCheck  = `\{"([^"]+)", check\w+,`
)

func read(t *testing.T, pattern string) (text string) {
	paths, _ := filepath.Glob(filepath.Join("../..", pattern)) // the patterns are valid
	for _, path := range slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") }) {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		text += string(data)
	}
	return text
}

// find returns what the pattern's one group matches, which is never nothing.
func find(t *testing.T, pattern, text string) (found []string) {
	t.Helper()
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	if len(found) == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	return found
}

func TestThePageOfErrorsHasEveryCodeWithARemedyAndNoOther(t *testing.T) {
	page := read(t, "docs/reference/errors.md")
	refusals := find(t, codeConstant, read(t, "internal/protocol/wire/*.go"))
	for heading, inSource := range map[string][]string{
		"Refusals": refusals,
		"Status":   find(t, codeConstant, read(t, "internal/node/status/*.go")),
		"Doctor":   find(t, doctorCheck, read(t, "internal/node/doctor/*.go")),
	} {
		_, section, _ := strings.Cut(page, "\n## "+heading+"\n")
		section, _, _ = strings.Cut(section, "\n## ")
		onPage := find(t, "(?m)^\\| `([^`]+)` \\|.+\\| [^|\n]+ \\|$", section)
		for _, code := range inSource {
			if !slices.Contains(onPage, code) {
				t.Errorf("docs/reference/errors.md has no row with a remedy for %s under %q", code, heading)
			}
		}
		for _, code := range onPage {
			// The status passes on the server's codes.
			if !slices.Contains(inSource, code) && !slices.Contains(refusals, code) {
				t.Errorf("docs/reference/errors.md has %s under %q, and the source does not", code, heading)
			}
		}
	}
}

func TestEveryFaultThatANodeIsToldIsOnThePage(t *testing.T) {
	onPage := find(t, `(?m)^\| (the [^|]+) \|`, read(t, "docs/reference/errors.md"))
	source := read(t, "internal/server/attestor/*.go") + read(t, "internal/server/throttle/*.go")
	for _, fault := range find(t, `Fault = "([^"]+)"`, strings.ReplaceAll(source, `wire.Busy + "`, `"`+wire.Busy)) {
		if !slices.ContainsFunc(onPage, func(start string) bool { return strings.HasPrefix(fault, start) }) {
			t.Errorf("docs/reference/errors.md does not explain %q", fault)
		}
	}
}

// Scripts and alerts match on these words.
func TestPromisedCodesStay(t *testing.T) {
	var offered []string
	for name, source := range map[string]struct{ pattern, files string }{
		"refusal":        {codeConstant, "internal/protocol/wire/*.go"},
		"status problem": {codeConstant, "internal/node/status/*.go"},
		"doctor check":   {doctorCheck, "internal/node/doctor/*.go"},
		"doctor verdict": {`Verdict = "([^"]+)"`, "internal/base/diagnosis/*.go"},
		"node state":     {`State = "([^"]+)"`, "internal/server/fleet/*.go"},
		"CA step":        {`Step = "([^"]+)"`, "internal/server/rollover/*.go"},
		"Secure Boot":    {`SecureBootState = "([^"]+)"`, "internal/server/verify/*.go"},
	} {
		for _, code := range find(t, source.pattern, read(t, source.files)) {
			offered = append(offered, name+": "+code)
		}
	}
	promisetest.Keep(t, "codes.txt", offered)
}
