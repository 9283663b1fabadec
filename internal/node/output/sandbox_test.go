package output

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
)

func TestTheDropInOpensOnlyWhatTheOutputsNeed(t *testing.T) {
	if got := dropIn([]config.Output{{}}, []string{"/etc/kubernetes/pki/app"}); got != "" {
		t.Errorf("for a folder that the unit may write already:\n%s", got)
	}
	_, got, _ := strings.Cut(dropIn([]config.Output{{Group: "app"}}, []string{"/srv/a/b", `/srv/100% "x"`, "/srv/a", "/srv/ab"}), "\n")
	const want = `[Service]
ReadWritePaths="-/srv/100%% \"x\""
ReadWritePaths=-/srv/a
ReadWritePaths=-/srv/ab
ExecStartPre=-+/var/lib/spirelet/bin/spirelet config make-folders
CapabilityBoundingSet=CAP_CHOWN
`
	if got != want {
		t.Errorf("got\n%s", got)
	}
}

func TestTheUnitNamesNoFolderThatAnotherUserCanReplace(t *testing.T) {
	root := layout.Root(t.TempDir())
	if os.MkdirAll(root.Path("/home/app"), 0o755) != nil || os.Chmod(root.Path("/home/app"), 0o777) != nil {
		t.Fatal("cannot make the folder")
	}
	got, err := MakeFolders(root, []config.Output{{Folder: "/home/app/deep/tls"}, {Folder: "/srv/app/tls"}})
	if err != nil || !slices.Equal(got, []string{"/home/app", "/srv/app/tls"}) {
		t.Errorf("got %v, %v", got, err)
	}
}
