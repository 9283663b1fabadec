package safedir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/layout"
)

const otherUser = 12345

var ownAccess = Access{UID: os.Geteuid(), GID: os.Getegid(), Mode: 0o640}

// tree is a temporary root that has the folder /srv, with dir open on it.
type tree struct {
	*testing.T
	root layout.Root
	dir  *Dir
}

func newTree(t *testing.T) tree {
	tr := tree{T: t, root: layout.Root(t.TempDir())}
	tr.dir = tr.open("/srv")
	return tr
}

func (tr tree) must(err error) {
	tr.Helper()
	if err != nil {
		tr.Fatal(err)
	}
}

// open makes the folder if it is missing.
func (tr tree) open(path string) *Dir {
	tr.Helper()
	dir, err := Open(tr.root, path, func(string) error { return nil })
	tr.must(err)
	tr.Cleanup(dir.Close)
	return dir
}

func (tr tree) path(name string) string { return filepath.Join(tr.root.Path("/srv"), name) }

func (tr tree) write(name, text string) {
	tr.Helper()
	tr.must(errors.Join(os.MkdirAll(filepath.Dir(tr.path(name)), 0o755), os.WriteFile(tr.path(name), []byte(text), 0o600), os.Chmod(tr.path(name), ownAccess.Mode)))
}

func (tr tree) link(name, target string) {
	tr.Helper()
	tr.must(os.Symlink(target, tr.path(name)))
}

func (tr tree) wantText(name, want string) {
	tr.Helper()
	if got, err := os.ReadFile(tr.path(name)); err != nil || string(got) != want {
		tr.Errorf("%s holds %q, %v; want %q", name, got, err, want)
	}
}

func (tr tree) names() (names []string) {
	entries, err := os.ReadDir(tr.path(""))
	tr.must(err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func (tr tree) needRoot() {
	if os.Geteuid() != 0 {
		tr.Skip("only root can give a file to another user")
	}
}

// whileSwapping calls try for half a second, while the two names keep changing places.
func (tr tree) whileSwapping(a, b string, try func()) {
	var done atomic.Bool
	var swapper sync.WaitGroup
	defer swapper.Wait()
	defer done.Store(true)
	swapper.Go(func() {
		for !done.Load() {
			if err := unix.Renameat2(unix.AT_FDCWD, tr.path(a), unix.AT_FDCWD, tr.path(b), unix.RENAME_EXCHANGE); err != nil {
				tr.Error(err)
				return
			}
		}
	})
	for end := time.Now().Add(time.Second / 2); time.Now().Before(end) && !tr.Failed(); {
		try()
	}
}

func TestLinksInAPrivateFolderAreResolved(t *testing.T) {
	tr := newTree(t)
	tr.link("relative", "absolute")
	tr.link("absolute", "/data")
	if got := tr.open("/srv/relative/tls").Path; got != "/data/tls" {
		t.Errorf("got %s", got)
	}
}

func TestALinkThatAnotherUserCanHaveMadeIsNotFollowed(t *testing.T) {
	for name, share := range map[string]func(tree) error{
		"the group may write":  func(tr tree) error { return os.Chmod(tr.path(""), 0o775) },
		"others may write":     func(tr tree) error { return os.Chmod(tr.path(""), 0o757) },
		"another user owns it": func(tr tree) error { tr.needRoot(); return os.Chown(tr.path(""), otherUser, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			tr := newTree(t)
			tr.write("real/file", "")
			tr.link("link", "real")
			tr.must(share(tr))
			if _, err := Open(tr.root, "/srv/link", nil); err == nil || !strings.Contains(err.Error(), "/srv/link: it is a link") {
				t.Errorf("got %v", err)
			}
			if got := tr.open("/srv/real/deep").Anchor(); got != "/srv" {
				t.Errorf("the anchor is %s", got)
			}
		})
	}
}

func TestTheAnchorOfAPrivatePathIsThePath(t *testing.T) {
	if got := newTree(t).open("/srv/a/b").Anchor(); got != "/srv/a/b" {
		t.Errorf("got %s", got)
	}
}

func TestALoopOfLinksIsAnError(t *testing.T) {
	tr := newTree(t)
	tr.link("loop", "loop")
	if _, err := Open(tr.root, "/srv/loop", nil); !errors.Is(err, syscall.ELOOP) {
		t.Errorf("got %v", err)
	}
}

func TestAFolderIsMadeOnlyIfTheCallerAllowsItsResolvedPath(t *testing.T) {
	tr := newTree(t)
	tr.link("link", "real")
	if _, err := Open(tr.root, "/srv/link/tls", nil); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("without mayMake: %v", err)
	}
	_, err := Open(tr.root, "/srv/link/tls", func(path string) error { return errors.New("not " + path) })
	if err == nil || err.Error() != "not /srv/real/tls" || tr.dir.Has("real") {
		t.Errorf("got %v, and /srv holds %v", err, tr.names())
	}
}

func TestModesDoNotDependOnTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	tr := newTree(t)
	tr.must(tr.dir.Write("key", nil, ownAccess))
	for name, want := range map[string]fs.FileMode{"": 0o755, "key": 0o640} {
		if info, err := os.Stat(tr.path(name)); err != nil || info.Mode().Perm() != want {
			t.Errorf("/srv/%s: %v, %v", name, info.Mode(), err)
		}
	}
}

func TestAFileGetsItsOwner(t *testing.T) {
	tr := newTree(t)
	tr.needRoot()
	want := Access{otherUser, otherUser + 1, 0o400}
	tr.must(tr.dir.Write("key", nil, want))
	if info, err := os.Stat(tr.path("key")); err != nil || accessOf(info) != want {
		t.Errorf("got %+v, %v", accessOf(info), err)
	}
}

func TestOnlyARealFolderIsEntered(t *testing.T) {
	tr := newTree(t)
	tr.write("real/file", "")
	tr.link("link", "real")
	if _, err := tr.dir.enter("link"); !errors.Is(err, syscall.ENOTDIR) {
		t.Errorf("got %v", err)
	}
}

func TestAFolderThatBecomesALinkWhileItIsOpenedIsNotEntered(t *testing.T) {
	tr := newTree(t)
	tr.write("app/own", "")
	tr.write("elsewhere/foreign", "")
	tr.link("link", "elsewhere")
	tr.whileSwapping("app", "link", func() {
		if dir, err := tr.dir.enter("app"); err == nil {
			defer dir.Close()
			if dir.Has("foreign") {
				t.Error("the link was followed")
			}
		}
	})
}

func TestHoldsWantsAPlainFileWithTheContentAndTheAccess(t *testing.T) {
	tr := newTree(t)
	tr.write("key", "text")
	tr.link("link", "key")
	tr.must(syscall.Mkfifo(tr.path("pipe"), uint32(ownAccess.Mode)))
	uid, gid := ownAccess.UID, ownAccess.GID
	for name, c := range map[string]struct {
		file, text string
		access     Access
		want       bool
	}{
		"the same":        {"key", "text", ownAccess, true},
		"another content": {"key", "next", ownAccess, false},
		"a longer file":   {"key", "tex", ownAccess, false},
		"another mode":    {"key", "text", Access{uid, gid, 0o600}, false},
		"another owner":   {"key", "text", Access{uid + 1, gid, 0o640}, false},
		"another group":   {"key", "text", Access{uid, gid + 1, 0o640}, false},
		"a link":          {"link", "text", ownAccess, false},
		"a pipe":          {"pipe", "", ownAccess, false},
		"nothing":         {"absent", "", ownAccess, false},
	} {
		if got := tr.dir.Holds(c.file, []byte(c.text), c.access); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestHoldsIsNotMisledByAFileThatIsReplacedMeanwhile(t *testing.T) {
	for name, replacement := range map[string]func(tree){
		"by a link to the wanted content": func(tr tree) { tr.write("wanted", "new"); tr.link("other", "wanted") },
		"by a pipe, which would block":    func(tr tree) { tr.must(syscall.Mkfifo(tr.path("other"), 0o600)) },
	} {
		t.Run(name, func(t *testing.T) {
			tr := newTree(t)
			tr.write("key", "old")
			replacement(tr)
			tr.whileSwapping("key", "other", func() {
				if tr.dir.Holds("key", []byte("new"), ownAccess) {
					t.Error("it read another file than the one that it checked")
				}
			})
		})
	}
}

func TestWriteReplacesALinkAndNeverWritesThroughIt(t *testing.T) {
	tr := newTree(t)
	tr.write("precious", "precious")
	tr.link("soft", "precious")
	tr.must(os.Link(tr.path("precious"), tr.path("hard")))
	for _, name := range []string{"soft", "hard"} {
		if err := tr.dir.create(name, []byte("key"), ownAccess); !errors.Is(err, fs.ErrExist) {
			t.Errorf("creating over the %s link: %v", name, err)
		}
		tr.must(tr.dir.Write(name, []byte("key"), ownAccess))
		tr.wantText(name, "key")
	}
	tr.wantText("precious", "precious")
}

func TestAnOpenFolderIsNotRedirectedByALinkInItsPlace(t *testing.T) {
	tr := newTree(t)
	dir := tr.open("/srv/app")
	tr.write("elsewhere/key", "precious")
	tr.must(os.Rename(tr.path("app"), tr.path("moved")))
	tr.link("app", "elsewhere")
	tr.must(dir.Write("key", []byte("key"), ownAccess))
	tr.wantText("moved/key", "key")
	tr.wantText("elsewhere/key", "precious")
}

func TestWriteLeavesNoTemporaryFileAndDeletesOnlyItsOwn(t *testing.T) {
	tr := newTree(t)
	for _, name := range []string{".key.spirelet-1", ".key.spirelet-backup", "1", "key/in-the-way"} {
		tr.write(name, "")
	}
	if err := tr.dir.Write("key", nil, ownAccess); err == nil || !strings.HasPrefix(err.Error(), "/srv/key: ") {
		t.Errorf("a write over a folder: %v", err)
	}
	if got := tr.names(); !slices.Equal(got, []string{".key.spirelet-backup", "1", "key"}) {
		t.Errorf("/srv holds %v", got)
	}
}
