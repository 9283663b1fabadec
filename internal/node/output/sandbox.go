package output

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/config"
)

// MakeFolders makes the outputs' folders, which the daemon may not do in its
// sandbox. It returns the folders that the sandbox must open, and the faults.
func MakeFolders(root layout.Root, outputs []config.Output) (folders []string, faults error) {
	for _, output := range outputs {
		if output.Err != nil || output.Folder == "" {
			continue
		}
		dir, err := openFolder(root, output, true)
		if err != nil {
			faults = errors.Join(faults, blame(output, err))
			continue
		}
		// If another user could put a loop of links in its place, the unit would not start.
		folders = append(folders, dir.Anchor())
		dir.Close()
	}
	return folders, faults
}

// OpenSandbox lets the daemon write these folders and give its outputs their
// owners, and takes back whatever else it was allowed before. The caller
// reloads systemd and restarts the daemon.
func OpenSandbox(root layout.Root, outputs []config.Output, folders []string) error {
	text := dropIn(outputs, folders)
	if text == "" {
		return CloseSandbox(root)
	}
	_, err := atomicfile.Ensure(root.Path(layout.OutputsDropIn), []byte(text), 0o644, 0o755)
	return err
}

// CloseSandbox undoes OpenSandbox. The outputs' files stay.
func CloseSandbox(root layout.Root) error {
	path := root.Path(layout.OutputsDropIn)
	if err := atomicfile.Remove(path); err != nil {
		return err
	}
	_ = os.Remove(filepath.Dir(path)) // it may hold the operator's own drop-ins
	return nil
}

func dropIn(outputs []config.Output, folders []string) string {
	var lines strings.Builder
	open := []string{filepath.Dir(layout.KubeletKubeconfig)} // by the unit itself
	for _, folder := range slices.Sorted(slices.Values(folders)) {
		if !slices.ContainsFunc(open, func(outer string) bool { return config.Within(folder, outer) }) {
			open = append(open, folder)
			// The dash: a folder that is gone must not keep the daemon from starting.
			fmt.Fprintf(&lines, "ReadWritePaths=%s\n", systemd.Quote("-"+folder))
		}
	}
	if len(open) > 1 {
		// The plus: outside the sandbox, which takes in only folders that exist.
		// The link is to the daemon's binary. This process may be a copy in a folder that anyone can write.
		fmt.Fprintf(&lines, "ExecStartPre=-+%s config make-folders\n", layout.BinaryLink)
	}
	if slices.ContainsFunc(outputs, func(o config.Output) bool { return o.Err == nil && o.Owner+o.Group != "" }) {
		lines.WriteString("CapabilityBoundingSet=CAP_CHOWN\n")
	}
	if lines.Len() == 0 {
		return ""
	}
	return "# `spirelet config apply` writes this from the outputs in " + layout.ConfigFile + ".\n[Service]\n" + lines.String()
}
