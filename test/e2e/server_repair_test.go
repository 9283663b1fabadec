//go:build lab && e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
)

// The lifetime makes the watchdog's timeout shorter than the unit's, so that too is tried on systemd.
const repairLifetime = 44 * time.Second

// TestServerRepair freezes each of the server's processes, and fills its disk.
func TestServerRepair(t *testing.T) {
	node, l := lab.Node(1), newLab(t)
	must(t, l.Up(t.Context(), lab.Cluster{Nodes: 1, TTL: repairLifetime, ServingTTL: repairLifetime}))
	step := func(name string, subtest func(*testing.T)) {
		t.Run(name, func(t *testing.T) {
			began := time.Now()
			defer func() {
				if t.Failed() {
					explainServer(t, began)
				}
			}()
			subtest(t)
		})
	}

	step("doctor and the metrics find no fault", func(t *testing.T) {
		must(t, holds(sh(t, cp, "spirelet-server doctor"), "ok       spire ", "ok       datastore", "ok       signing-ca", "ok       admission-policy"))
		awaitServerMetrics(t, `check{check="signing-ca",verdict="ok"} 1`, "datastore_up 1")
		// It is skipped if the unit's sandbox refuses adjtimex.
		awaitServerMetrics(t, `check{check="clock",verdict="skipped"} 0`)
		expectSame(t, "the server's restarts", "0", serverProperty(t, "NRestarts"))
	})
	for _, process := range []struct{ name, arguments string }{{"SPIRE", "run -expandEnv"}, {"the composer", "plugin composer"}, {"the attestor", "plugin attestor"}} {
		step(process.name+" is restarted when it freezes", func(t *testing.T) { testFrozenServer(t, process.arguments) })
	}
	step("a full disk shows in doctor and the metrics, and passes by itself", func(t *testing.T) { testFullServerDisk(t, node) })
}

func testFrozenServer(t *testing.T, arguments string) {
	before := serverProperty(t, "MainPID")
	pid := sh(t, cp, fmt.Sprintf(`for pid in %[1]s $(pgrep --parent %[1]s); do
		case "$(tr '\0' ' ' </proc/$pid/cmdline)" in *"%[2]s"*) echo $pid ;; esac
	done`, before, arguments))
	if len(strings.Fields(pid)) != 1 {
		t.Fatalf("under %s, the processes with %q are %q", before, arguments, pid)
	}
	sh(t, cp, "kill -STOP "+pid)
	frozen := time.Now()
	// The bound is a quarter of the lifetime. The rest is for a busy machine.
	eventually(t, repairLifetime/2, "the unit is active again", func(ctx context.Context) error {
		out, err := cp.Run(ctx, "systemctl", "show", "--property=MainPID,ActiveState", layout.ServerUnit)
		if err != nil || strings.Contains(out+"\n", "MainPID="+before+"\n") {
			return errors.Join(err, fmt.Errorf("it has not been restarted: %s", out))
		}
		return holds(out, "ActiveState=active")
	})
	t.Logf("active again after %s", time.Since(frozen).Round(100*time.Millisecond))
	// systemd names the cause in a line about the unit.
	must(t, holds(sh(t, cp, fmt.Sprintf("journalctl --unit %s --since @%d", layout.ServerUnit, frozen.Unix())), "Watchdog timeout"))
	awaitServerMetrics(t, `check{check="signing-ca",verdict="ok"} 1`)
}

func testFullServerDisk(t *testing.T, node lab.Host) {
	// A filesystem of its own, so that the journal and etcd keep their room. The unit sees it from its next start.
	sh(t, cp, fmt.Sprintf(`systemctl stop %[1]s
		cp -a %[2]s /root/server-state
		mount -t tmpfs -o size=16m,mode=700 tmpfs %[2]s
		cp -a /root/server-state/. %[2]s
		systemctl start %[1]s`, layout.ServerUnit, layout.ServerStateDir))
	pid := serverProperty(t, "MainPID")
	const filler = layout.ServerStateDir + "/filler"
	shFails(t, cp, "head -c 16M /dev/zero >"+filler, "No space left")

	_, _ = node.Run(t.Context(), "spirelet", "doctor") // it attests, and fails
	awaitServerMetrics(t, "datastore_up 0", `check{check="disk",verdict="failed"} 1`, `result="error"}`)
	shFails(t, cp, "spirelet-server doctor", "failed   disk", "skipped  datastore")

	sh(t, cp, "rm "+filler)
	freed := time.Now()
	awaitServerMetrics(t, "datastore_up 1", `check{check="disk",verdict="failed"} 0`)
	awaitRotations(t, node, identity.KubeletClient, freed, 1)
	expectSame(t, "SPIRE's process", pid, serverProperty(t, "MainPID"))
}

func serverProperty(t *testing.T, name string) string {
	return strings.TrimSpace(sh(t, cp, "systemctl show --value --property="+name+" "+layout.ServerUnit))
}

const scrapeServer = `curl --silent --show-error --max-time 5 http://127.0.0.1:9811/metrics | grep -v -e '^#' -e _bucket`

func awaitServerMetrics(t *testing.T, want ...string) {
	t.Helper()
	eventually(t, 40*time.Second, fmt.Sprintf("the server's metrics have %q", want), func(ctx context.Context) error {
		out, err := cp.Shell(ctx, scrapeServer)
		if err != nil {
			return err
		}
		return holds(out, want...)
	})
}

func explainServer(t *testing.T, since time.Time) {
	for _, script := range []string{
		"systemctl show --property=MainPID,ActiveState,SubState,Result,NRestarts,StatusText,WatchdogUSec " + layout.ServerUnit,
		"spirelet-server doctor",
		"df " + layout.ServerStateDir,
		scrapeServer,
		fmt.Sprintf("journalctl --unit %s --since @%d --output short-precise --lines 80 | cut -c -400", layout.ServerUnit, since.Unix()),
	} {
		out, err := cp.Shell(t.Context(), "exec 2>&1\n"+script)
		t.Logf("cp$ %s\n%s\n(%v)", script, out, err)
	}
}
