package output

import (
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
)

func TestOnlyTheProgramThatNamesTheFileIsSignalled(t *testing.T) {
	for line, want := range map[string]int{
		"/usr/bin/etcd --cert-file=/srv/a": 1, "etcd --cert-file /srv/a": 1, "etcd --cert-file=/srv/a2": 0, "vi /srv/a": 0, "etcd": 0,
	} {
		root := layout.Root(t.TempDir())
		processtest.Start(t, root, processtest.Process{Args: strings.Fields(line), UID: 1000, InnerPID: 7, OwnNetwork: true, Mounts: []string{"/srv /srv"}})
		if got := readers(root, signalled); len(got) != want {
			t.Errorf("%s: got %v", line, got)
		}
	}
}

var signalled = config.Output{Folder: "/srv", Items: []config.Item{{Name: "a"}}, Reload: &config.Reload{Process: "etcd"}}

func TestAPodThatOnlyNamesTheFileIsNotSignalled(t *testing.T) {
	for mount, want := range map[string]int{
		"/ /host": 1, "/srv/a//deleted /srv/a": 1, "0:77 /srv /srv": 0, "/var/lib/kubelet/pods/1/volumes/v/srv /srv": 0, "/opt /opt": 0,
	} {
		root := layout.Root(t.TempDir())
		processtest.Start(t, root, processtest.Process{Args: []string{"etcd", "/srv/a"}, InnerPID: 1, Mounts: []string{mount}})
		if got := readers(root, signalled); len(got) != want {
			t.Errorf("with %s mounted: got %v", mount, got)
		}
	}
}

func TestAProcessThatHasEndedMeanwhileFailsNoReload(t *testing.T) {
	reader := exec.CommandContext(t.Context(), "sleep", "60")
	if err := reader.Start(); err != nil {
		t.Fatal(err)
	}
	send := func(signal syscall.Signal) error {
		const ended = "8388608" // above any PID that Linux gives out
		command := kill(signal, []string{ended, strconv.Itoa(reader.Process.Pid)})
		return exec.CommandContext(t.Context(), command[0], command[1:]...).Run()
	}
	if send(999) == nil {
		t.Error("a signal that was not delivered counts as a reload")
	}
	if err := send(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	if err := reader.Wait(); err == nil || !strings.Contains(err.Error(), "terminated") {
		t.Errorf("the other process ended with %v", err)
	}
}
