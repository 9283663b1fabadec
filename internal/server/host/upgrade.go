package host

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lib/pq"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// A newer SPIRE migrates its datastore as it starts, and the older one cannot
// start on the result. So the datastore is copied first, and each upgrade
// replaces the last one's copy. docs/how-to/upgrade.md says how to put it back.
const (
	copySuffix      = ".before-upgrade"
	copyTablePrefix = "before_upgrade_"
	// versionFile names the last SPIRE that ran on a data folder. It is inside
	// that folder, so that putting the copy back restores it too.
	versionFile = "spire-version"
)

// copyBeforeUpgrade copies the datastore if an older SPIRE than the program at spire used it last.
func copyBeforeUpgrade(ctx context.Context, root layout.Root, spire, kind, connection string) error {
	out, err := exec.CommandContext(ctx, spire, "--version").CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s --version: %w", spire, err)
	}
	next, err := version.ParseGeneric(strings.TrimSpace(string(out)))
	if err != nil {
		return fmt.Errorf("%s --version: %w", spire, err)
	}
	if err = copyDataDir(dataDir(root), next); err == nil && kind == postgres {
		err = copyTables(ctx, connection, next)
	}
	if err != nil {
		return hint.Wrap(fmt.Errorf("copying the datastore before SPIRE %s migrates it: %w", next, err),
			"nothing was migrated: fix that, or roll back as docs/how-to/upgrade.md says")
	}
	return nil
}

// isUpgrade takes an unknown last version for an older one.
func isUpgrade(last string, next *version.Version) bool {
	parsed, err := version.ParseGeneric(strings.TrimSpace(last))
	return err != nil || parsed.LessThan(next)
}

// copyDataDir copies SPIRE's folder, with its keys and any SQLite datastore, if
// next is an upgrade. No SPIRE runs on it now, so the files are consistent.
func copyDataDir(dir string, next *version.Version) error {
	marker := filepath.Join(dir, versionFile)
	last, err := os.ReadFile(marker)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if !isUpgrade(string(last), next) {
		return nil
	}
	if files, _ := os.ReadDir(dir); len(files) > 0 { // a new server has none
		if err := replaceWithCopy(dir+copySuffix, dir); err != nil {
			return err
		}
	}
	_, err = atomicfile.Ensure(marker, []byte(next.String()+"\n"), 0o600, 0o700)
	return err
}

// replaceWithCopy gives the copy its name only once all of it is on disk.
func replaceWithCopy(target, source string) (err error) {
	partial := target + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o700)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(partial)) }()
	folder, err := os.Open(partial)
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := os.CopyFS(partial, os.DirFS(source)); err != nil {
		return err
	}
	if err := unix.Syncfs(int(folder.Fd())); err != nil {
		return err
	}
	if err := os.RemoveAll(target); err != nil {
		return err
	}
	return errors.Join(os.Rename(partial, target), unix.Syncfs(int(folder.Fd())))
}

// copyTables copies each of SPIRE's tables in PostgreSQL, if next is an upgrade.
// The copies are in the same schema, since the user may have no right to make another.
func copyTables(ctx context.Context, connection string, next *version.Version) error {
	db, err := openDatabase(connection)
	if err != nil {
		return err
	}
	defer db.Close()
	// One snapshot for all tables, since other servers go on writing.
	tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // it fails after a commit

	// A migration writes this table first. The lock keeps a server that starts at
	// the same time from replacing the copy with a migrated datastore.
	if _, err := tx.ExecContext(ctx, `LOCK TABLE migrations IN EXCLUSIVE MODE`); isUndefinedTable(err) {
		return nil // a new database
	} else if err != nil {
		return err
	}
	var last string
	var tables pq.StringArray
	err = tx.QueryRowContext(ctx, `SELECT (SELECT coalesce(max(code_version), '') FROM migrations), array_agg(tablename::text)
		FROM pg_tables WHERE schemaname = current_schema() AND pg_has_role(tableowner, 'USAGE')`).Scan(&last, &tables)
	if err != nil || !isUpgrade(last, next) {
		return err
	}
	if !slices.Contains(tables, "migrations") {
		return errors.New("the database's user does not own SPIRE's tables in its current schema")
	}
	var drops, copies string
	for _, table := range tables {
		if strings.HasPrefix(table, copyTablePrefix) {
			drops += fmt.Sprintf("DROP TABLE %s;", pq.QuoteIdentifier(table))
		} else {
			copies += fmt.Sprintf("CREATE TABLE %s AS TABLE %s;", pq.QuoteIdentifier(copyTablePrefix+table), pq.QuoteIdentifier(table))
		}
	}
	if _, err := tx.ExecContext(ctx, drops+copies); err != nil {
		return err
	}
	return tx.Commit()
}
