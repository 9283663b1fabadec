package server

import (
	"cmp"
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

func TestAFailedFirstSaveOfTheMirrorDoesNotLookLikeALostDatastore(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	root := layout.Root(t.TempDir())
	m, err := registry.OpenMirror(root, server.Registry)
	must(t, err)
	sync := func() error {
		repaired, err := m.Sync(t.Context())
		if repaired {
			t.Error("a datastore that lost nothing counts as repaired")
		}
		return err
	}

	path := root.Path(layout.RecordsFile)
	must(t, os.MkdirAll(path, 0o700))
	if !errors.Is(sync(), registry.ErrNotSaved) {
		t.Fatal("the copy was written over a folder")
	}
	must(t, os.Remove(path))
	must(t, sync())
	_, err = os.Stat(path)
	must(t, err)
}

func TestRevokeFailsIfTheRevocationIsOnlyInTheDatastore(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	m := enrolled(t, server, "n1", "10.0.0.1")
	awaitCopy(t, server, "/spirelet/copied/")
	must(t, os.WriteFile(server.Root.Path(layout.RecordsFile), []byte(`{"version": 2}`), 0o600))
	server.MustFail(words("revoke n1 --yes"), "left: the revocation would be lost with the datastore", "has version 2")
	m.refused(wire.CodeRevoked)
}

func TestACommandLeavesTheCopyToSPIREsUserAndStagedEntriesToTheNextStart(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	root := layout.Root(t.TempDir())
	must(t, registry.Stage(root, registry.Snapshot{}))
	user := cmp.Or(os.Geteuid(), 1) // root gives the folder away
	must(t, os.Chown(root.Path(layout.ServerStateDir), user, -1))
	must(t, registry.SaveRecords(t.Context(), root, server.Registry))
	info, err := os.Stat(root.Path(layout.RecordsFile))
	must(t, err)
	if owner := int(info.Sys().(*syscall.Stat_t).Uid); owner != user {
		t.Errorf("the copy belongs to %d, and its folder to %d", owner, user)
	}
	_, err = os.Stat(root.Path(layout.StagedEntriesFile))
	must(t, err)
}
