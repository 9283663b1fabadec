package host

import (
	"context"
	"database/sql"
	"fmt"
	"net/url"

	_ "modernc.org/sqlite" // needs no cgo, unlike SPIRE's driver
)

// maxMissingEvents is well above what failed transactions and PostgreSQL's crashes skip.
const maxMissingEvents = 1000

var eventTables = []string{"registered_entries_events", "attested_node_entries_events"}

// deleteBeforeGap takes a table, a query for the last ID that it has given out, and the limit.
// It counts up to that ID and not to the last row, since the next event follows that ID.
const deleteBeforeGap = `DELETE FROM %[1]s WHERE id <= (
	SELECT max(id) FROM (SELECT id, row_number() OVER (ORDER BY id DESC) - 1 AS later FROM %[1]s) AS events
	WHERE (%[2]s) - id - later > %[3]d)`

// deleteEventsBeforeGap deletes each event of SPIRE's entry cache after which many IDs are missing.
// SPIRE would look up every missing ID after its oldest event, and serve no new entry meanwhile.
// A server that starts loads all entries, and one that runs has read past the gap.
func deleteEventsBeforeGap(ctx context.Context, kind, connection string) error {
	ctx, cancel := context.WithTimeout(ctx, databaseTimeout)
	defer cancel()
	open, hasTable, lastID := openDatabase, `SELECT to_regclass($1) IS NOT NULL`, `SELECT last_value FROM %s_id_seq`
	if kind != postgres {
		if !exists(connection) {
			return nil
		}
		open, hasTable, lastID = openSQLite, `SELECT count(*) > 0 FROM sqlite_master WHERE name = $1`, `SELECT seq FROM sqlite_sequence WHERE name = '%s'`
	}
	db, err := open(connection)
	if err != nil {
		return err
	}
	defer db.Close()
	for _, table := range eventTables {
		var found bool
		if err = db.QueryRowContext(ctx, hasTable, table).Scan(&found); err == nil && found {
			_, err = db.ExecContext(ctx, fmt.Sprintf(deleteBeforeGap, table, fmt.Sprintf(lastID, table), maxMissingEvents))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", table, err)
		}
	}
	return nil
}

func openSQLite(path string) (*sql.DB, error) {
	return sql.Open("sqlite", (&url.URL{Scheme: "file", OmitHost: true, Path: path, RawQuery: "mode=rw"}).String())
}
