package output

import (
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/config"
)

func TestTheDropInOpensOnlyWhatTheOutputsNeed(t *testing.T) {
	if got := dropIn([]config.Output{{}}, []string{"/etc/kubernetes/pki/app"}, "/usr/bin/spirelet"); got != "" {
		t.Errorf("for a folder that the unit may write already:\n%s", got)
	}
	_, got, _ := strings.Cut(dropIn([]config.Output{{Group: "app"}}, []string{"/srv/a/b", `/srv/100% "x"`, "/srv/a", "/srv/ab"}, "/usr/bin/spirelet"), "\n")
	const want = `[Service]
ReadWritePaths="-/srv/100%% \"x\""
ReadWritePaths=-/srv/a
ReadWritePaths=-/srv/ab
ExecStartPre=-+/usr/bin/spirelet config make-folders
CapabilityBoundingSet=CAP_CHOWN
`
	if got != want {
		t.Errorf("got\n%s", got)
	}
}
