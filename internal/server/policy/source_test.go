package policy

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
)

func withNode(name string) string { return head + "nodes:\n" + row(name, name, "10.0.0.1") }

// follow returns a source of the policy at path, and what it has reported.
func follow(t *testing.T, path string) (*source, *[]error) {
	t.Helper()
	reports := new([]error)
	s, err := newSource(path, func(_ *Policy, err error) { *reports = append(*reports, err) }, nil)
	if err != nil {
		t.Fatal(err)
	}
	return s, reports
}

func wantNode(t *testing.T, s *source, name string) {
	t.Helper()
	if got := s.Current().Nodes[0].Name; got != name {
		t.Fatalf("the policy in force has node %s, want %s", got, name)
	}
}

func TestABadFileLeavesTheLastGoodPolicyAndIsReportedOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "policy.yaml")
	write(t, path, withNode("a"))
	s, reports := follow(t, path)
	for i, spoil := range []func(){
		func() { write(t, path, "") },
		func() { write(t, path, withNode("b")[:len(head)+40]) },
		func() { write(t, path, withNode("b")+"nodez: []\n") },
		func() { _ = os.Remove(path) },
	} {
		spoil()
		wantNode(t, s, "a")
		wantNode(t, s, "a")
		if len(*reports) != i+1 || (*reports)[i] == nil || s.Err() == nil {
			t.Fatalf("after fault %d, the reports are %v", i, *reports)
		}
	}
	write(t, path, withNode("a"))
	if err := s.Err(); err != nil || len(*reports) != 5 || (*reports)[4] != nil {
		t.Errorf("after the fix: %v, and the reports are %v", err, *reports)
	}
}

func TestAServerDoesNotStartOnABadPolicy(t *testing.T) {
	path := filepath.Join(t.TempDir(), "policy.yaml")
	write(t, path, "")
	if _, err := newSource(path, nil, nil); err == nil {
		t.Error("no error")
	}
}

func TestWritesWithinOneTickOfTheClockAreSeen(t *testing.T) {
	path := filepath.Join(t.TempDir(), "policy.yaml")
	write(t, path, withNode("a"))
	s, _ := follow(t, path)
	for _, name := range "bcdefghij" {
		write(t, path, withNode(string(name)))
		wantNode(t, s, string(name))
	}
}

func TestASwappedFileOrSymlinkIsSeen(t *testing.T) {
	// The bubble's clock is years from the files', so they count as long unchanged.
	synctest.Test(t, func(t *testing.T) {
		t.Chdir(t.TempDir())
		for _, name := range []string{"a", "b", "c"} {
			write(t, name, withNode(name))
		}
		if err := errors.Join(os.Symlink("a", "policy.yaml"), os.Symlink("b", "next")); err != nil {
			t.Fatal(err)
		}
		s, _ := follow(t, "policy.yaml")
		first := s.Current()
		if s.Current() != first {
			t.Error("an unchanged file was parsed again")
		}
		for _, swap := range [][3]string{{"next", "policy.yaml", "b"}, {"c", "b", "c"}} {
			if err := os.Rename(swap[0], swap[1]); err != nil {
				t.Fatal(err)
			}
			wantNode(t, s, swap[2])
		}
		if s.Current().Hash == first.Hash {
			t.Error("the hash did not change")
		}
	})
}
