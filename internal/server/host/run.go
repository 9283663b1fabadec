package host

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
)

const (
	postgres = "postgres"
	// sqliteOptions keep prepared statements. SPIRE otherwise spends more on compiling a query than on running it.
	sqliteOptions = "?_stmt_cache_size=16"
	// gcPercent is well below Go's default of 100. Most of the memory of SPIRE and the attestor is the nodes'
	// connections, and the heap would otherwise grow to twice that after a power cut.
	gcPercent = "40"
)

// Exec replaces this process with spire-server.
func Exec(ctx context.Context, root layout.Root, warn func(format string, args ...any)) error {
	spire, err := layout.FindSPIRE("spire-server")
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(root.Path(layout.ServerRunDir), 0o700); err != nil {
		return err
	}
	if err := FinishSwap(root); err != nil {
		return err
	}
	kind, connection, err := datastore(ctx, root)
	if err != nil {
		return err
	}
	if err := copyBeforeUpgrade(ctx, root, spire, kind, connection); err != nil {
		return err
	}
	// SPIRE works without this, and a full disk must not keep it from starting.
	if err := deleteEventsBeforeGap(ctx, kind, connection); err != nil {
		warn("SPIRE's events were not checked for a gap, which would delay new entries: %v", err)
	}
	if kind != postgres {
		connection += sqliteOptions
	}
	variables := map[string]string{
		binaryVariable: self, databaseTypeVariable: kind, databaseVariable: connection,
		"GOGC": cmp.Or(os.Getenv("GOGC"), gcPercent),
	}
	for name, value := range variables {
		quoted := strconv.Quote(value)
		if err := os.Setenv(name, quoted[1:len(quoted)-1]); err != nil {
			return err
		}
	}
	return syscall.Exec(spire, []string{spire, "run", "-expandEnv", "-config", root.Path(layout.ServerConfigFile)}, os.Environ())
}

// CheckDatastore returns why SPIRE could not start on its PostgreSQL. It is nil for SQLite.
func CheckDatastore(ctx context.Context, root layout.Root) error {
	_, _, err := datastore(ctx, root)
	return err
}

// datastore returns SPIRE's database_type and connection_string.
func datastore(ctx context.Context, root layout.Root) (kind, connection string, err error) {
	settings, err := Load(root)
	if err != nil || settings.Database == "" {
		return "sqlite3", filepath.Join(dataDir(root), "datastore.sqlite3"), err
	}
	anchor, err := ReadRoot(root)
	if err != nil {
		return "", "", err
	}
	if connection, err = connectionString(root, settings.Database); err != nil {
		return "", "", err
	}
	return postgres, connection, checkDatabase(ctx, connection, settings.TrustDomain, anchor)
}

// Start enables the server's unit, and returns once SPIRE answers. With restart, one that runs is restarted.
func Start(ctx context.Context, restart bool) error { return start(ctx, layout.ServerUnit, restart) }

// StartSync enables the sync's unit and starts it anew, since it reads the settings only once.
func StartSync(ctx context.Context) error { return start(ctx, layout.SyncUnit, true) }

func start(ctx context.Context, unit string, restart bool) error {
	conn, err := systemd.Connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.Enable(ctx, unit); err != nil {
		return err
	}
	if restart {
		return conn.Restart(ctx, unit)
	}
	return conn.Start(ctx, unit)
}
