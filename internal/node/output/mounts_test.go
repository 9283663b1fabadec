package output

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
)

func fakeMounts(t *testing.T, kind func(path string) uint32) {
	before := fileSystemOf
	fileSystemOf = kind
	t.Cleanup(func() { fileSystemOf = before })
}

func TestTheUnitNamesNoRemoteFolderUnlessTheRootIsRemoteToo(t *testing.T) {
	root, disk := layout.Root(t.TempDir()), uint32(unix.EXT4_SUPER_MAGIC)
	fakeMounts(t, func(path string) uint32 {
		if config.Within(path, root.Path("/mnt")) {
			return unix.NFS_SUPER_MAGIC
		}
		return disk
	})
	outputs := []config.Output{{Name: "far", Folder: "/mnt/tls"}, {Name: "near", Folder: "/srv/tls"}}
	if got, err := MakeFolders(root, outputs); err == nil || !strings.Contains(err.Error(), "output far: /mnt/tls is on NFS") || !slices.Equal(got, []string{"/srv/tls"}) {
		t.Errorf("got %v, %v", got, err)
	}
	disk = unix.NFS_SUPER_MAGIC
	if got, err := MakeFolders(root, outputs); err != nil || len(got) != 2 {
		t.Errorf("on a machine without a disk: got %v, %v", got, err)
	}
}

func TestAFolderThatHangsDoesNotDelayTheStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mount := make(chan uint32)
		defer close(mount)
		fakeMounts(t, func(string) uint32 { return <-mount })
		if err := RemakeFolders(layout.Root(t.TempDir()), []config.Output{{Folder: "/mnt/tls"}}); err == nil || !strings.Contains(err.Error(), "has not answered") {
			t.Errorf("got %v", err)
		}
		synctest.Wait()
	})
}
