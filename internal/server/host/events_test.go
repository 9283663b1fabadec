package host

import (
	"database/sql"
	"os"
	"path/filepath"
	"testing"
)

func TestOnlyEventsBeforeAGapAreDeleted(t *testing.T) {
	for name, c := range map[string]struct{ ids, lastID, want string }{
		"no gap":             {"(7),(8),(9)", "9", "7,8,9"},
		"the limit":          {"(1),(1002)", "1002", "1,1002"},
		"one more":           {"(1),(2),(1004),(1005)", "1005", "1004,1005"},
		"gaps that add up":   {"(1),(700),(1400)", "1400", "700,1400"},
		"a gap after them":   {"(1),(2)", "5000", ""},
		"pruned before them": {"(5000),(5001)", "5001", "5000,5001"},
	} {
		t.Run(name, func(t *testing.T) {
			path, table := filepath.Join(t.TempDir(), "datastore"), eventTables[1]
			db, err := sql.Open("sqlite", path)
			if err != nil {
				t.Fatal(err)
			}
			defer db.Close()
			if _, err := db.ExecContext(t.Context(), "CREATE TABLE "+table+" (id integer primary key autoincrement);"+
				"INSERT INTO "+table+" VALUES "+c.ids+"; UPDATE sqlite_sequence SET seq = "+c.lastID); err != nil {
				t.Fatal(err)
			}
			if err := deleteEventsBeforeGap(t.Context(), "sqlite3", path); err != nil {
				t.Fatal(err)
			}
			var got sql.NullString
			if err := db.QueryRowContext(t.Context(), "SELECT group_concat(id) FROM "+table).Scan(&got); err != nil || got.String != c.want {
				t.Errorf("got %q, %v; want %q", got.String, err, c.want)
			}
		})
	}
}

func TestANewServerGetsNoDatastoreFromTheSearchForGaps(t *testing.T) {
	dir := t.TempDir()
	err := deleteEventsBeforeGap(t.Context(), "sqlite3", filepath.Join(dir, "datastore"))
	if files, _ := os.ReadDir(dir); err != nil || len(files) > 0 {
		t.Errorf("got %v and %v", err, files)
	}
}
