package host

import (
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
)

func TestTheEnvironmentFileOverridesTheShellAndShowsInNoError(t *testing.T) {
	root := layout.Root(t.TempDir())
	t.Setenv("CLOUD_SECRET", "the shell's")
	if _, err := atomicfile.Ensure(root.Path(layout.ServerEnvironmentFile), []byte("# keys\r\nCLOUD_SECRET=\"a$b=c\"\r\nhunter2\n"), 0o600, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := LoadEnvironment(root); err == nil || !strings.Contains(err.Error(), "server.env:3") || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("got %v", err)
	}
	if got := os.Getenv("CLOUD_SECRET"); got != "a$b=c" {
		t.Errorf("got %q", got)
	}
}
