package host

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"k8s.io/apimachinery/pkg/util/version"
)

func TestTheDataFolderIsCopiedOnceForEachUpgrade(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "spire")
	for _, step := range []struct{ what, spire, wantCopy string }{
		{"a new server", "1.15.3", ""},
		{"a restart", "1.15.3", ""},
		{"an upgrade", "1.16.0", "after a restart"},
		{"another restart", "1.16.0", "after a restart"},
		{"a downgrade", "1.15.3", "after a restart"},
		{"a patch release", "1.16.1", "after a downgrade"},
	} {
		if err := copyDataDir(dir, version.MustParseGeneric(step.spire)); err != nil {
			t.Fatal(err)
		}
		if copied, _ := os.ReadFile(filepath.Join(dir+copySuffix, "datastore")); string(copied) != step.wantCopy {
			t.Errorf("%s: the copy holds %q, want %q", step.what, copied, step.wantCopy)
		}
		if err := os.WriteFile(filepath.Join(dir, "datastore"), []byte("after "+step.what), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if info, err := os.Stat(dir + copySuffix); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the copy holds SPIRE's keys, and is %v: %v", info, err)
	}
}

func TestACopyThatFailsStopsEveryStartAndLeavesNothing(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "spire")
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Mkfifo(filepath.Join(dir, "cannot-be-copied"), 0o600); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if err := copyDataDir(dir, version.MustParseGeneric("1.15.3")); err == nil {
			t.Error("SPIRE would migrate a datastore that has no copy")
		}
	}
	if left, _ := filepath.Glob(dir + ".*"); len(left) > 0 {
		t.Errorf("it left %v", left)
	}
}
