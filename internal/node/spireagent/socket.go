package spireagent

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/pkg/attest"
)

// ShareSocket lets every user reach the Workload API if the grant has an
// identity for a program of its own, and else only root. The folder holds
// nothing but the socket, and the agent decides what each caller gets.
func ShareSocket(root layout.Root, grant attest.Grant) error {
	mode := fs.FileMode(0o700)
	if slices.ContainsFunc(grant.Roles, func(role attest.Role) bool { return role.Direct }) {
		mode = 0o711
	}
	return os.Chmod(filepath.Dir(root.Path(layout.WorkloadSocket)), mode)
}
