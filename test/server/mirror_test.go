package server

import (
	"os"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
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
		records, repaired, err := m.Repair(t.Context())
		must(t, err)
		if repaired {
			t.Error("a datastore that lost nothing counts as repaired")
		}
		return m.Save(t.Context(), records)
	}

	path := root.Path(layout.RecordsFile)
	must(t, os.MkdirAll(path, 0o700))
	if sync() == nil {
		t.Fatal("the copy was written over a folder")
	}
	must(t, os.Remove(path))
	must(t, sync())
	_, err = os.Stat(path)
	must(t, err)
}
