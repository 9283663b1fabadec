package rollover

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
)

func TestTwoStepsNeverRunAtOnce(t *testing.T) {
	r := &Rollover{root: layout.Root(t.TempDir())}
	if _, err := atomicfile.Ensure(r.root.Path(layout.ServerSettingsFile), nil, 0o600, 0o700); err != nil {
		t.Fatal(err)
	}
	step := func() error { return nil }
	if err := r.Exclusive(func() error { return r.Exclusive(step) }); !strings.Contains(fmt.Sprint(err), "is running") {
		t.Errorf("during a step: %v", err)
	}
	if err := r.Exclusive(step); err != nil {
		t.Errorf("after it: %v", err)
	}
}
