package output

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
)

// remakePatience is how long folders may hold up the daemon's start, and so the kubelet's.
const remakePatience = 3 * time.Second

// remote names the file systems that hang when something else fails.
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
// looks at it first. A machine whose root is remote depends on that anyway.
func checkLocal(root layout.Root, folder string) error {
	if kind := fileSystemOf(root.Path(folder)); remote[kind] != "" && kind != fileSystemOf(root.Path("/")) {
		return hint.Wrap(fmt.Errorf("%s is on %s, where a fault would keep %s from starting", folder, remote[kind], layout.DaemonUnit),
			"give the output a folder on a local disk")
	}
	return nil
}

// RemakeFolders is MakeFolders for each start of the daemon. systemd forgives
// its failure, but fails the unit if it hangs; so it gives up, and the process must end.
func RemakeFolders(root layout.Root, outputs []config.Output) error {
	done := make(chan error, 1)
	go func() {
		_, err := MakeFolders(root, outputs)
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(remakePatience):
		return hint.Wrap(fmt.Errorf("an output's folder has not answered in %s", remakePatience), "`spirelet status` will name the output")
	}
}
