package output

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
)

func TestACopyIsAPlainFileBehindNoLinkThatAnotherUserCouldHavePlaced(t *testing.T) {
	root := layout.Root(t.TempDir())
	at := root.Path
	if err := errors.Join(
		os.Mkdir(at("own"), 0o700), os.Mkdir(at("shared"), 0o700), os.Chmod(at("shared"), 0o777),
		os.WriteFile(at("own/key"), []byte("text"), 0o600), os.WriteFile(at("shared/file"), []byte("text"), 0o600),
		os.Symlink("key", at("own/link")), os.Symlink("../shared/link", at("own/onwards")), os.Symlink("loop", at("own/loop")),
		os.Symlink("../own/key", at("shared/link")), os.Symlink("../own", at("shared/folder")), os.Link(at("own/key"), at("shared/hard")),
		syscall.Mkfifo(at("own/pipe"), 0o600), os.WriteFile(at("own/large"), make([]byte, plainfile.MaxSize+1), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	const refused = "link in a folder that others"
	for path, want := range map[string]string{
		"/own/key": "text", "/own/link": "text", "/shared/file": "text",
		"/shared/link": refused, "/shared/folder/key": refused, "/own/onwards": refused, "/shared/hard": refused,
		"/own/pipe": "not a plain file", "/own/large": "not a plain file", "/own/loop": "too many levels",
	} {
		data, err := (&sources{root: root, lastGood: map[string][]byte{}}).readCopy(path)
		if string(data) != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%s: got %.20q, %v", path, data, err)
		}
	}
}
