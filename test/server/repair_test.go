package server

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/spireagent"
	nodestate "github.com/spirelet/spirelet/internal/node/state"
	nodestatus "github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// This runs the node's two programs as their units do, but with no systemd to restart them.
func TestTheNodesProgramsShowWhenTheyNeedARestart(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	m, root, binary := enrolled(t, server, "node1", "127.0.0.1"), server.Root, server.Root.Path("spirelet")
	if output, err := exec.Command("go", "build", "-o", binary, "../../cmd/agent").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	must(t, os.WriteFile(root.Path(layout.ConfigFile), []byte("listen: off\n"), 0o600))
	must(t, config.Save(root.Path(layout.ConfigFile), config.Membership{
		TrustDomain: server.Domain, Server: server.Address, CAHashes: []identity.Digest{server.CAHash}, Evidence: "tpm", TPMDevice: m.chip.Socket,
	}))
	must(t, serverconn.SaveBundle(root, server.Discover().Bundle))
	must(t, nodestate.State{Grant: m.granted().Grant}.Save(root))
	start := func(command string, env ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), binary, command)
		cmd.Env = append(append(os.Environ(), server.Env...), append(env, "DBUS_SYSTEM_BUS_ADDRESS=unix:path="+root.Path("no-bus"))...)
		cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, 10*time.Second
		cmd.Stderr, cmd.SysProcAttr = t.Output(), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		must(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() })
		return cmd
	}

	hung := func(patience time.Duration, says string) {
		t.Helper()
		if err := spireagent.Ping(t.Context(), root, patience); !errors.Is(err, spireagent.ErrHung) || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
	if err := spireagent.Ping(t.Context(), root, time.Minute); err == nil || errors.Is(err, spireagent.ErrHung) {
		t.Errorf("an agent that has not started: %v", err)
	}
	agent := start("spire-agent")
	spiretest.Eventually(t, "the agent's answer", func() bool { return spireagent.Ping(t.Context(), root, time.Minute) == nil })

	systemd, err := net.ListenPacket("unixgram", root.Path("notify"))
	must(t, err)
	defer systemd.Close()
	daemon := start("run", "NOTIFY_SOCKET="+root.Path("notify"))
	must(t, systemd.SetDeadline(time.Now().Add(time.Minute)))
	for _, want := range []string{"WATCHDOG_USEC=55000000", "WATCHDOG=1"} {
		for message, n := make([]byte, 1024), 0; string(message[:n]) != want; {
			n, _, err = systemd.ReadFrom(message)
			must(t, err)
		}
	}
	must(t, systemd.Close())
	server.Stop()
	spiretest.Eventually(t, "the folder's end", func() bool { return os.RemoveAll(root.Path(layout.StateDir)) == nil })
	if daemon.Wait() == nil {
		t.Error("the daemon ended without an error")
	}
	daemon = start("run")
	spiretest.Eventually(t, "a daemon that knows its node without the server", func() bool {
		current := nodestatus.Read(t.Context(), root)
		return current.Node == "node1" && current.Problems[0].Code != nodestatus.CodeDaemonDown
	})
	// A daemon would ask this machine's systemd to restart the agent.
	must(t, errors.Join(daemon.Process.Signal(syscall.SIGTERM), daemon.Wait()))

	must(t, agent.Process.Signal(syscall.SIGSTOP))
	spiretest.Eventually(t, "the agent's silence", func() bool { return errors.Is(spireagent.Ping(t.Context(), root, time.Second), spireagent.ErrHung) })
	must(t, agent.Process.Signal(syscall.SIGCONT))
	must(t, spireagent.Ping(t.Context(), root, time.Minute))
	must(t, os.RemoveAll(root.Path(layout.AgentDir)))
	hung(time.Minute, "folder was deleted")
	must(t, os.RemoveAll(filepath.Dir(root.Path(layout.WorkloadSocket))))
	hung(time.Minute, "socket was deleted")
}
