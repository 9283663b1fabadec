// Package deptest checks which packages a program links.
package deptest

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/spirelet/spirelet/"

// Check fails unless the package under test links needed, and nothing whose path
// contains one of banned. A banned path of this module must exist, so that moving
// a package cannot leave a rule that matches nothing.
func Check(t *testing.T, needed string, banned ...string) {
	t.Helper()
	linked := strings.Fields(list(t, "-deps", "."))
	if !slices.Contains(linked, needed) {
		t.Fatalf("the list lacks even %s", needed)
	}
	checkout := strings.TrimSpace(list(t, "-m", "-f", "{{.Dir}}"))
	for _, ban := range banned {
		if folder, ours := strings.CutPrefix(ban, module); ours {
			if _, err := os.Stat(filepath.Join(checkout, folder)); err != nil {
				t.Errorf("the rule for %s is stale: %v", ban, err)
			}
		}
		for _, path := range linked {
			if strings.Contains(path, ban) {
				t.Errorf("it links %s", path)
			}
		}
	}
}

func list(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...).Output()
	if err != nil {
		t.Fatal(err)
	}
	return string(out)
}
