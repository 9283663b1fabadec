package server

import (
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/testkit/pgtest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// notified is systemd's end of a unit's NOTIFY_SOCKET.
type notified struct {
	t        *testing.T
	messages chan string
}

// watch gives the server's next start the environment of its unit.
func watch(t *testing.T, server *spiretest.Server) notified {
	socket := server.Root.Path("notify")
	conn, err := net.ListenPacket("unixgram", socket)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	server.Env = append(server.Env, "NOTIFY_SOCKET="+socket, "WATCHDOG_USEC=8000000")
	n := notified{t, make(chan string, 10000)}
	go func() {
		message := make([]byte, 1000)
		for size, _, err := conn.ReadFrom(message); err == nil; size, _, err = conn.ReadFrom(message) {
			n.messages <- string(message[:size])
		}
	}()
	return n
}

func (n notified) next() string {
	n.t.Helper()
	select {
	case message := <-n.messages:
		return message
	case <-time.After(90 * time.Second):
		n.t.Fatal("systemd hears nothing")
		return ""
	}
}

// await returns the first message with this start.
func (n notified) await(start string) (message string) {
	n.t.Helper()
	fed := 0
	for message = n.next(); !strings.HasPrefix(message, start); message = n.next() {
		if fed++; fed > 90 {
			n.t.Fatalf("the watchdog is fed, and systemd never hears %q", start)
		}
	}
	return message
}

// skip drops what systemd has heard until now.
func (n notified) skip() {
	for len(n.messages) > 0 {
		<-n.messages
	}
}

// expectFed waits for the watchdog to be fed this often, with no call for a restart.
func (n notified) expectFed(times int) {
	n.t.Helper()
	for times > 0 {
		if message := n.next(); message == "WATCHDOG=1" {
			times--
		} else if strings.HasPrefix(message, "STATUS=restarting") {
			n.t.Fatalf("systemd heard %q", message)
		}
	}
}

// awaitRestart waits until the watchdog is no longer fed, for this reason.
func (n notified) awaitRestart(reason string) {
	n.t.Helper()
	message := n.await("STATUS=restarting")
	contains(n.t, message, reason)
	select {
	case message := <-n.messages:
		n.t.Fatalf("then systemd heard %q", message)
	case <-time.After(3 * time.Second):
	}
}

func TestTheWatchdogIsNotFedWhileSPIREOrTheComposerIsFrozen(t *testing.T) {
	t.Parallel()
	server := spiretest.Init(t, "--ttl", "40s", "--serving-ttl", "40s")
	systemd := watch(t, server)
	server.Start()
	// The attestor needs no sign of life but its own feeding, so for it this timeout is the whole bound.
	if message := systemd.await("WATCHDOG_USEC="); message != "WATCHDOG_USEC=6666666" {
		t.Errorf("for a quarter of 40 s, systemd heard %q", message)
	}
	for reason, pid := range map[string]int{"SPIRE is frozen": server.PID(), "the composer is frozen": plugin(t, server, "composer")} {
		t.Cleanup(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
		systemd.expectFed(4)
		must(t, syscall.Kill(pid, syscall.SIGSTOP))
		systemd.awaitRestart(reason)
		must(t, syscall.Kill(pid, syscall.SIGCONT))
	}
	systemd.expectFed(1)
}

func TestADatabaseThatHangsOrIsDownRestartsNothing(t *testing.T) {
	t.Parallel()
	db := pgtest.Start(t)
	server := spiretest.Init(t, append(db.InitFlags(), "--ttl", "80s", "--serving-ttl", "80s")...)
	systemd := watch(t, server)
	server.Start()
	awaitCheck(t, server, "datastore", diagnosis.OK) // or its write could deadlock with these locks
	const longerThanItsPatience = 9                  // seconds, for these lifetimes
	systemd.skip()
	release := db.Hold("LOCK registered_entries, bundles, attested_node_entries, ca_journals IN ACCESS EXCLUSIVE MODE")
	systemd.expectFed(longerThanItsPatience)
	release()
	db.Stop()
	systemd.expectFed(longerThanItsPatience)
}
