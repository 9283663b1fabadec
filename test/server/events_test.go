package server

import (
	"crypto/x509"
	"database/sql"
	"fmt"
	"strings"
	"testing"

	_ "modernc.org/sqlite"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

var eventTables = []string{"registered_entries_events", "attested_node_entries_events"}

// fill makes the gap three weeks of events at 5,000 nodes. SPIRE needs minutes to look for them.
func fill(statements, table string) string {
	return strings.NewReplacer("{table}", table, "{gap}", "10000000").Replace(statements)
}

// joinsAt enrols node n, and waits until each server gives it its certificates. The first server has the policy.
func joinsAt(t *testing.T, n int, servers ...*spiretest.Server) {
	t.Helper()
	m := enrolled(t, servers[0], fmt.Sprint("n", n), fmt.Sprint("10.0.0.", n))
	for _, server := range servers[1:] {
		writePolicy(t, server, readPolicy(t, servers[0]))
	}
	for _, server := range servers {
		m.at(server).granted().fetch(&x509.CertificateRequest{})
	}
}

func expectEventsChecked(t *testing.T, server *spiretest.Server) {
	t.Helper()
	if strings.Contains(server.Log(), "not checked for a gap") {
		t.Error("a start could not check the events")
	}
}

func TestAGapInTheEventsOnSQLiteDelaysNoJoin(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	joinsAt(t, 1, server)
	for i, statements := range []string{
		// The events from a clock that was ahead are left, and all later ones were pruned.
		`UPDATE {table} SET created_at = '2100-01-01 00:00:00+00:00'; UPDATE sqlite_sequence SET seq = seq + {gap} WHERE name = '{table}'`,
		// The same, and the latest event is not yet pruned.
		`UPDATE {table} SET created_at = '2100-01-01 00:00:00+00:00'; INSERT INTO {table} (id, created_at) SELECT max(id) + {gap}, datetime() FROM {table}`,
	} {
		server.Stop()
		db, err := sql.Open("sqlite", server.Root.Path(layout.ServerStateDir+"/spire/datastore.sqlite3"))
		must(t, err)
		for _, table := range eventTables {
			_, err := db.ExecContext(t.Context(), fill(statements, table))
			must(t, err)
		}
		must(t, db.Close())
		server.Start()
		joinsAt(t, 2+i, server)
	}

	// As after a power cut, the last writes are only in SQLite's log when we open it.
	server.Kill()
	server.Start()
	joinsAt(t, 4, server)
	if nodes := len(state(t, server).Names()); nodes != 4 {
		t.Errorf("%d of 4 nodes are left", nodes)
	}
	expectEventsChecked(t, server)
}

func TestAGapInTheEventsOnPostgreSQLDelaysNoJoin(t *testing.T) {
	a, b, db := twoServers(t)
	joinsAt(t, 1, a, b)
	forEachTable := func(statements string) (output string) {
		for _, table := range eventTables {
			output += db.SQL(fill(statements, table)) + "\n"
		}
		return output
	}
	restartKeepsTheEvents := func() {
		t.Helper()
		const recent = `SELECT min(id) FROM {table} WHERE created_at < '2100-01-01'`
		before := forEachTable(recent)
		a.Stop()
		a.Start()
		if after := forEachTable(recent); after != before {
			t.Errorf("the first events were %q, and are %q after a start", before, after)
		}
	}

	// A crash of PostgreSQL skips 32 IDs, which is no reason to delete what the other server may not have read.
	forEachTable(`SELECT setval('{table}_id_seq', last_value + 32) FROM {table}_id_seq`)
	restartKeepsTheEvents()

	// A rollback or a restore has put old events back, and the sequences have gone on.
	a.Stop()
	b.Stop()
	forEachTable(`SELECT setval('{table}_id_seq', last_value + {gap}) FROM {table}_id_seq`)
	a.Start()
	b.Start()
	joinsAt(t, 2, a, b)

	// Events from a clock that was ahead are left, and one server starts while the other runs.
	forEachTable(`INSERT INTO {table} (id, created_at) SELECT min(id) - {gap}, '2100-01-02' FROM {table}`)
	restartKeepsTheEvents()
	if left := forEachTable(`SELECT count(*) FROM {table} WHERE created_at > '2100-01-01'`); strings.Join(words(left), " ") != "0 0" {
		t.Errorf("events before the gap are left: %s", left)
	}
	joinsAt(t, 3, a, b)
	expectEventsChecked(t, a)
}
