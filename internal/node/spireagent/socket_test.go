package spireagent

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestTheSocketIsOpenOnlyWhileAProgramFetchesAnIdentityItself(t *testing.T) {
	root := layout.Root(t.TempDir())
	dir := filepath.Dir(root.Path(layout.WorkloadSocket))
	must(t, os.MkdirAll(dir, 0o700))
	for _, step := range []struct {
		direct bool
		want   fs.FileMode
	}{{true, 0o711}, {false, 0o700}} {
		must(t, shareSocket(root, attest.Grant{Roles: []attest.Role{{Name: "kubelet-client"}, {Name: "backup", Direct: step.direct}}}))
		info, err := os.Stat(dir)
		must(t, err)
		if info.Mode().Perm() != step.want {
			t.Errorf("direct is %v, and the mode %v", step.direct, info.Mode())
		}
	}
}
