package join

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

// removeLeftovers deletes the temporary files of a run that was killed; some
// hold a key. The daemon must be stopped.
func (h *host) removeLeftovers() (err error) {
	for _, path := range []string{
		layout.StateFile, layout.BundleFile, layout.JournalFile, layout.ConfigFile, layout.JoinConfigFile,
		layout.KubeletDropIn, layout.KubeletKubeconfig, layout.ClusterCAFile,
		filepath.Join(layout.UnitDir, layout.AgentUnit), filepath.Join(layout.UnitDir, layout.DaemonUnit),
	} {
		err = errors.Join(err, atomicfile.RemoveLeftovers(h.root.Path(path)))
	}
	return err
}

// uninstall removes all that join made. It leaves the operator's settings, the
// host key, and the files of a server on the same host.
func (h *host) uninstall(ctx context.Context) error {
	if err := h.stopUnits(ctx); err != nil {
		return err
	}
	if err := h.removeLeftovers(); err != nil {
		return err
	}
	if err := errors.Join(kubelet.RemoveDropIn(h.root), h.releaseOutputs()); err != nil {
		return err
	}
	for _, unit := range slices.Backward(ourUnits) {
		if err := h.units.Disable(ctx, unit); err != nil {
			return err
		}
		if err := systemd.RemoveUnit(h.root, unit); err != nil {
			return err
		}
	}
	if err := h.units.Reload(ctx); err != nil {
		return err
	}
	if err := config.Forget(h.root.Path(layout.ConfigFile)); err != nil {
		h.warn("%s was left as it is: %v", layout.ConfigFile, err)
	}
	return removeState(h.root)
}

// removeState deletes the state file last: while it is there, the machine
// counts as joined, and leave can be run again.
func removeState(root layout.Root) error {
	dir := root.Path(layout.StateDir)
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if name := entry.Name(); name != filepath.Base(layout.StateFile) && name != filepath.Base(layout.HostKeyFile) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	if err != nil {
		return err
	}
	if err := os.RemoveAll(root.Path(layout.StateFile)); err != nil {
		return err
	}
	_ = os.Remove(dir) // it may hold the host key, or be a mount point
	return nil
}
