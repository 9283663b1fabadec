package output

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/config"
)

// remakeTimeout is how long folders may delay the daemon's start, and so the kubelet's.
const remakeTimeout = 3 * time.Second

// remote names the file systems that can hang when a server or a helper process fails.
var remote = map[uint32]string{
	unix.NFS_SUPER_MAGIC: "NFS", unix.CIFS_SUPER_MAGIC: "SMB", unix.SMB2_SUPER_MAGIC: "SMB",
	unix.CEPH_SUPER_MAGIC: "CephFS", unix.V9FS_MAGIC: "9P", unix.FUSE_SUPER_MAGIC: "FUSE",
}

// fileSystemOf returns the type of the file system that holds path, or 0.
var fileSystemOf = func(path string) uint32 {
	var info unix.Statfs_t
	_ = unix.Statfs(path, &info)
	return uint32(info.Type) // signed on some architectures
}

// checkLocal refuses a folder that could keep the daemon from starting: systemd
// opens it to build the sandbox. A machine whose root is remote depends on that anyway.
func checkLocal(root layout.Root, folder string) error {
	if kind := fileSystemOf(root.Path(folder)); remote[kind] != "" && kind != fileSystemOf(root.Path("/")) {
		return hint.Wrap(fmt.Errorf("%s is on %s, where a fault would keep %s from starting", folder, remote[kind], layout.DaemonUnit),
			"give the output a folder on a local disk")
	}
	return nil
}

// MakeFolders makes the outputs' folders, which the daemon may not do in its
// sandbox. It returns the folders that the sandbox must open, and the faults.
func MakeFolders(root layout.Root, outputs []config.Output) (folders []string, faults error) {
	for _, output := range outputs {
		if output.Err != nil || output.Folder == "" {
			continue
		}
		dir, err := openFolder(root, output, true)
		if err != nil {
			faults = errors.Join(faults, withName(output, err))
			continue
		}
		// Name only what no other user can replace: a loop of links there would keep the unit from starting.
		folders = append(folders, dir.Anchor())
		dir.Close()
	}
	return folders, faults
}

// RemakeFolders is MakeFolders for each start of the daemon. systemd ignores its
// failure, but fails the unit if it hangs. So it times out, and the caller must then exit.
func RemakeFolders(root layout.Root, outputs []config.Output) error {
	var err error
	if !finishesWithin(remakeTimeout, func() { _, err = MakeFolders(root, outputs) }) {
		return hint.Wrap(fmt.Errorf("an output's folder has not answered in %s", remakeTimeout), "`spirelet status` will name the output")
	}
	return err
}

// OpenSandbox lets the daemon write these folders and give its outputs their
// owners, and revokes whatever else it was allowed before. The caller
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
	return systemd.RemoveDropIn(root, layout.OutputsDropIn)
}

func dropIn(outputs []config.Output, folders []string) string {
	var lines strings.Builder
	open := []string{filepath.Dir(layout.KubeletKubeconfig)} // the unit itself opens this one
	for _, folder := range slices.Sorted(slices.Values(folders)) {
		if !slices.ContainsFunc(open, func(outer string) bool { return config.Within(folder, outer) }) {
			open = append(open, folder)
			// With the "-", a folder that is gone does not keep the daemon from starting.
			fmt.Fprintf(&lines, "ReadWritePaths=%s\n", systemd.Quote("-"+folder))
		}
	}
	if len(open) > 1 {
		// The "+" runs the command outside the sandbox, which can open only folders that exist.
		// Name the daemon's binary, not this process's, which may be a copy in a folder that anyone can write.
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
