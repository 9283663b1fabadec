package systemd_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/deploy"
	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
)

func TestAUnitRunsTheBinaryWhereverItIsAndYieldsToAPackage(t *testing.T) {
	root := layout.Root(t.TempDir())
	path := root.Path(layout.UnitDir + "/" + layout.DaemonUnit)
	if err := systemd.InstallUnit(root, layout.DaemonUnit, "/opt/100% my\ntools/spirelet"); err != nil {
		t.Fatal(err)
	}
	if text, _ := os.ReadFile(path); !strings.Contains(string(text), "\nExecStart=\"/opt/100%% my\\ntools/spirelet\" run\n") {
		t.Errorf("the unit:\n%s", text)
	}

	packaged, _ := deploy.Units.ReadFile("systemd/" + layout.DaemonUnit)
	if _, err := atomicfile.Ensure(root.Path("/usr/lib/systemd/system/"+layout.DaemonUnit), packaged, 0o644, 0o755); err != nil {
		t.Fatal(err)
	}
	if err := systemd.InstallUnit(root, layout.DaemonUnit, "/usr/bin/spirelet"); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a copy hides the package's unit: %v", err)
	}
}
