//go:build lab && e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
)

// TestTwoServers takes each server away while it serves one node's rotation and another's join.
// It is the scenario whose etcd is external.
func TestTwoServers(t *testing.T) {
	node1, node2, node3, second := lab.Node(1), lab.Node(2), lab.Node(3), lab.SecondServer
	ctx, l := t.Context(), newLab(t)
	must(t, l.Up(ctx, lab.Cluster{Nodes: 3, TwoServers: true, ExternalEtcd: true, TTL: 2 * time.Minute, ServingTTL: time.Hour, NoJoin: true}))
	must(t, l.Join(ctx, node1))
	began := time.Now()

	inTurn(t, "the first server is killed", func(t *testing.T) {
		interrupt(t, cp, second, node1, node2, func() {
			// Stopping it too keeps systemd from starting it again.
			sh(t, cp, "systemctl kill --signal=KILL "+layout.ServerUnit+"; systemctl stop "+layout.ServerUnit)
		})
		sh(t, cp, "systemctl start "+layout.ServerUnit)
	})
	inTurn(t, "the second loses power, and tells no one", func(t *testing.T) {
		interrupt(t, second, cp, node1, node3, func() { must(t, second.Stop(ctx)) })
		since := time.Now()
		for _, node := range []lab.Host{node1, node2} {
			awaitRotations(t, node, identity.KubeletClient, since, 1)
		}
		must(t, second.Start(ctx))
		sh(t, second, "systemctl start "+layout.ServerUnit) // only to wait for it
	})

	expectStayedReady(t, node1, began)
	refused, err := cp.Unauthorized(ctx, began)
	must(t, err)
	for _, node := range []lab.Host{node1, node2, node3} {
		expectAttested(t, node)
		failed, err := node.JournalLines(ctx, layout.DaemonUnit, began, "attestation failed")
		must(t, err)
		if len(failed)+len(refused) > 0 {
			t.Errorf("%s noticed: %s %s", node, failed, refused)
		}
	}
	expectNoCSR(t)
}

// interrupt calls kill when victim has all but finished a rotation check of one
// node and the join of another, and wants both to end well.
func interrupt(t *testing.T, victim, survivor, rotating, joining lab.Host, kill func()) {
	ctx := t.Context()
	line, err := lab.JoinCommand(ctx)
	must(t, err)
	// Until the kill, new connections reach only the victim.
	for _, node := range []lab.Host{rotating, joining} {
		sh(t, node, fmt.Sprintf(`nft 'table inet steer { chain out { type filter hook output priority 0; ip daddr %s tcp dport %d tcp flags syn drop; }; }'`, survivor.Address(), lab.SPIREPort))
	}
	release := holdChecks(t, rotating, joining)
	awaitHeld(t, victim, 1)
	held, joined := time.Now(), make(chan error, 1)
	go func() {
		_, err := joining.Shell(ctx, line)
		joined <- err
	}()
	awaitHeld(t, victim, 2)
	for _, node := range []lab.Host{rotating, joining} {
		sh(t, node, "nft delete table inet steer")
	}
	kill()
	killed := time.Now()
	release()

	awaitRotations(t, rotating, identity.KubeletClient, held, 1)
	t.Logf("%s rotated %s after the kill", rotating, time.Since(killed).Round(time.Second))
	must(t, <-joined)
	must(t, joining.WaitReady(ctx))
	t.Logf("%s was Ready %s after the kill", joining, time.Since(killed).Round(time.Second))
}

// holdChecks makes the last write of the nodes' rotation checks wait for a lock in the database.
func holdChecks(t *testing.T, nodes ...lab.Host) (release func()) {
	script := "BEGIN;\n"
	for _, node := range nodes {
		ek, err := node.EKHash(t.Context())
		must(t, err)
		script += fmt.Sprintf("INSERT INTO attested_node_entries (spiffe_id) VALUES ('spiffe://%s/spire/agent/spirelet/tpm/%s/rotation') ON CONFLICT (spiffe_id) DO UPDATE SET updated_at = now();\n",
			lab.TrustDomain, strings.TrimPrefix(ek, "sha256:"))
	}
	psql, err := lab.Database.Command(t.Context(), lab.PSQL("spire")...)
	must(t, err)
	input, err := psql.StdinPipe()
	must(t, err)
	must(t, psql.Start())
	_, err = io.WriteString(input, script)
	must(t, err)
	return func() { must(t, errors.Join(input.Close(), psql.Wait())) } // with no COMMIT
}

func awaitHeld(t *testing.T, server lab.Host, checks int) {
	t.Helper()
	eventually(t, 90*time.Second, fmt.Sprintf("%s is in %d checks", server, checks), func(ctx context.Context) error {
		query := fmt.Sprintf("SELECT 'held ' || count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND client_addr = '%s'", server.Address())
		out, err := lab.Database.Pipe(ctx, strings.NewReader(query), lab.PSQL("spire")...)
		return errors.Join(err, holds(out, fmt.Sprint("held ", checks)))
	})
}
