package activity

import (
	"context"
	"fmt"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

func machine(id int) identity.Machine { return identity.Machine{Kind: "tpm", ID: fmt.Sprint(id)} }

func refuse(l *Log, id int, node string) {
	l.Note(time.Now(), admit.Candidate{Facts: verify.Facts{Machine: machine(id)}}, admit.Decision{Node: node, Refusal: &attest.Refusal{Code: "code"}})
}

// runLog runs an empty log until stop. read returns what is on disk.
func runLog(t *testing.T) (l *Log, read func() map[identity.Machine]Record, stop func()) {
	root := layout.Root(t.TempDir())
	if err := os.MkdirAll(root.Path(layout.ServerStateDir), 0o700); err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	l = NewLog(root, nil)
	go l.Run(ctx, func(err error) { t.Error(err) })
	return l, func() map[identity.Machine]Record {
		synctest.Wait()
		records, err := Read(root)
		if err != nil {
			t.Fatal(err)
		}
		return records
	}, stop
}

func TestOnlyTheTimeOfARenewalWaitsForTheSlowerWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, read, stop := runLog(t)
		grant := func(id int, hostname string) time.Time {
			l.Note(time.Now(), admit.Candidate{Facts: verify.Facts{Machine: machine(id)}, Hostname: hostname}, admit.Decision{Node: "n"})
			return time.Now()
		}
		// With this many the usual pause is about 3 s, and that for renewals about 17 s.
		const nodes, usualPause = 5000, 5 * time.Second
		for id := range nodes {
			grant(id, "host")
		}
		time.Sleep(2 * usualPause)
		wantStored := func(what string, id int, at time.Time, want bool) {
			t.Helper()
			if got := read()[machine(id)].Seen.Equal(at); got != want {
				t.Errorf("%s is stored: %v, want %v", what, got, want)
			}
			time.Sleep(usualPause)
		}

		wantStored("another hostname", 0, grant(0, "other"), true)
		refuse(l, 0, "n")
		wantStored("a refusal", 0, time.Now(), true)
		wantStored("a grant after a refusal", 0, grant(0, ""), true)
		wantStored("a first grant", nodes, grant(nodes, "host"), true)
		renewal := grant(1, "host")
		wantStored("a renewal, at once", 1, renewal, false)
		time.Sleep(3 * usualPause)
		wantStored("a renewal, later", 1, renewal, true)
		time.Sleep(time.Hour)
		wantStored("a grant after an hour", 2, grant(2, "host"), true)
		wantStored("another, right after that write", 3, grant(3, "host"), true)
		renewal = grant(2, "host")
		stop()
		wantStored("a renewal, after a shutdown", 2, renewal, true)
	})
}

func TestAFloodOfUnenrolledMachinesCostsNoWritesAndPushesOutNoNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, read, stop := runLog(t)
		refuse(l, 0, "n1")
		const unenrolled = 3 * maxPending
		for id := 1; id <= unenrolled; id++ {
			time.Sleep(time.Millisecond)
			refuse(l, id, "")
		}
		if records := read(); len(records) != 1 {
			t.Errorf("within a second of the first write, the file has %d records", len(records))
		}
		time.Sleep(time.Second)
		records := read()
		if _, newest := records[machine(unenrolled)]; len(records) != maxPending+1 || !newest || !records[machine(0)].Refused() {
			t.Errorf("%d records; the newest unenrolled machine is there: %v; the node's is %v", len(records), newest, records[machine(0)])
		}

		l.Note(time.Now(), records[machine(0)].Candidate(), admit.Decision{Node: "n1"})
		stop()
		if node := read()[machine(0)]; node.Refused() || node.Refusal == nil {
			t.Errorf("after a grant and a shutdown, the node's record is %v", node)
		}
	})
}

func TestANodesLastEvidenceIsKnownAfterARestart(t *testing.T) {
	root := layout.Root(t.TempDir())
	if err := os.MkdirAll(root.Path(layout.ServerStateDir), 0o700); err != nil {
		t.Fatal(err)
	}
	l := NewLog(root, nil)
	for id, node := range []string{"n0", "n1", ""} {
		refuse(l, id, node)
		if node != "" {
			l.Recognise(machine(id), node, fmt.Sprint("former", id))
			l.Recognise(machine(id), node, fmt.Sprint("last", id))
		}
		refuse(l, id, node)
	}
	l.Forget(machine(1))
	if _, err := l.write(); err != nil {
		t.Fatal(err)
	}
	records, err := Read(root)
	if err != nil {
		t.Fatal(err)
	}
	for _, l := range []*Log{l, NewLog(root, records)} {
		if !l.Knows("last0") || len(l.known) != 1 {
			t.Errorf("it knows %v", l.known)
		}
	}
}
