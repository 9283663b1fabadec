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

func TestAFloodOfUnenrolledMachinesCostsNoWritesAndPushesOutNoNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := layout.Root(t.TempDir())
		if err := os.MkdirAll(root.Path(layout.ServerStateDir), 0o700); err != nil {
			t.Fatal(err)
		}
		read := func() map[identity.Machine]Record {
			synctest.Wait()
			records, err := Read(root)
			if err != nil {
				t.Fatal(err)
			}
			return records
		}
		ctx, stop := context.WithCancel(t.Context())
		l := NewLog(root, nil)
		go l.Run(ctx, func(err error) { t.Error(err) })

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
