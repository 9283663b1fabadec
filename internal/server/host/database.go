package host

import (
	"bytes"
	"cmp"
	"context"
	"crypto/x509"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/lib/pq" // SPIRE's own driver, so that what passes here works there
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const databaseTimeout = 20 * time.Second

// databaseDefaults are the parameters of a URL that does not set them.
var databaseDefaults = map[string]string{
	// Whoever can write to the database can add a root.
	"sslmode":         "verify-full",
	"connect_timeout": "5",
	// A server that loses power within a transaction would keep its rows locked for hours.
	"idle_in_transaction_session_timeout": "15000",
}

// Database is how to reach PostgreSQL. What is left empty stays as the host has it.
type Database struct {
	url        string
	pgpass, ca []byte
}

// ParseDatabase checks a URL, a password and a file of CAs. The last two may be empty.
func ParseDatabase(address string, password []byte, caFile string) (Database, error) {
	// No error repeats the URL: it may hold a password.
	u, err := url.Parse(address)
	if err != nil || u.Scheme != "postgres" && u.Scheme != "postgresql" || u.User.Username() == "" || len(u.Path) < 2 {
		return Database{}, errors.New("the database's URL is not like postgres://spire@db.example:5432/spire")
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return Database{}, errors.New("the parameters of the database's URL are not like ?sslmode=verify-full&connect_timeout=5")
	}
	if _, has := u.User.Password(); has || query.Has("password") {
		return Database{}, hint.Wrap(errors.New("the database's URL holds a password, which every user of this host can see in the process list"),
			"change that password, and give the new one in a file")
	}
	if strings.Contains(u.Host, ",") {
		return Database{}, hint.Wrap(errors.New("the database's URL names several hosts, and SPIRE takes one"), "give a name or a proxy that follows the primary")
	}
	d := Database{url: u.String()}
	if line := strings.TrimRight(string(password), "\r\n"); strings.ContainsAny(line, "\r\n") {
		return Database{}, errors.New("the password's file has more than one line")
	} else if line != "" {
		d.pgpass = []byte("*:*:*:*:" + strings.NewReplacer(`\`, `\\`, ":", `\:`).Replace(line) + "\n")
	}
	if caFile != "" {
		certificates, err := certset.ReadSmall(caFile)
		if err != nil {
			return Database{}, err
		}
		d.ca = certificates.PEM()
	}
	return d, nil
}

// Verified reports whether the connection is encrypted, and the database's name is checked.
func (d Database) Verified() bool {
	u, err := url.Parse(d.url)
	return err == nil && (!u.Query().Has("sslmode") || u.Query().Get("sslmode") == databaseDefaults["sslmode"])
}

// or fills in what d leaves empty.
func (d Database) or(other Database) Database {
	d.url = cmp.Or(d.url, other.url)
	if d.pgpass == nil {
		d.pgpass = other.pgpass
	}
	if d.ca == nil {
		d.ca = other.ca
	}
	return d
}

func storedDatabase(root layout.Root, s Settings) Database {
	d := Database{url: s.Database}
	// Either may be absent, and a connection that needs one says so.
	d.pgpass, _ = os.ReadFile(root.Path(layout.DatabasePasswordFile))
	d.ca, _ = os.ReadFile(root.Path(layout.DatabaseCAFile))
	return d
}

func (d Database) saveFiles(root layout.Root) error {
	for path, data := range map[string][]byte{layout.DatabasePasswordFile: d.pgpass, layout.DatabaseCAFile: d.ca} {
		if data == nil {
			continue
		}
		if _, err := atomicfile.Ensure(root.Path(path), data, 0o600, 0o700); err != nil {
			return err
		}
	}
	return nil
}

// connectionString also points this process's environment at the password's
// file, which the driver reads for each connection.
func connectionString(root layout.Root, address string) (string, error) {
	for _, variable := range os.Environ() {
		// A shell's settings are not the unit's, and some make the driver panic.
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "PG") {
			if err := os.Unsetenv(name); err != nil {
				return "", err
			}
		}
	}
	u, err := url.Parse(address)
	if err != nil {
		return "", fmt.Errorf("the database's URL in %s is damaged", root.Path(layout.ServerSettingsFile))
	}
	query := u.Query()
	for name, value := range databaseDefaults {
		if !query.Has(name) {
			query.Set(name, value)
		}
	}
	if ca := root.Path(layout.DatabaseCAFile); exists(ca) && !query.Has("sslrootcert") {
		query.Set("sslrootcert", ca)
	}
	u.RawQuery = query.Encode()
	return u.String(), os.Setenv("PGPASSFILE", root.Path(layout.DatabasePasswordFile))
}

// try runs checkDatabase with temporary files, so that a failure leaves the host's own files unchanged.
func (d Database) try(ctx context.Context, domain spiffeid.TrustDomain, anchor *x509.Certificate) (err error) {
	dir, err := os.MkdirTemp("", "spirelet")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := d.saveFiles(layout.Root(dir)); err != nil {
		return err
	}
	connection, err := connectionString(layout.Root(dir), d.url)
	if err != nil {
		return err
	}
	return checkDatabase(ctx, connection, domain, anchor)
}

// checkDatabase refuses a database that is in use under another root. SPIRE
// would add ours to the bundle, even one that was revoked, and every node would trust it.
func checkDatabase(ctx context.Context, connection string, domain spiffeid.TrustDomain, anchor *x509.Certificate) error {
	ctx, cancel := context.WithTimeout(ctx, databaseTimeout)
	defer cancel()
	db, err := openDatabase(connection)
	if err != nil {
		return err
	}
	defer db.Close()
	var bundles int
	var ours []byte
	err = db.QueryRowContext(ctx, `SELECT count(*), (SELECT data FROM bundles WHERE trust_domain = $1) FROM bundles`, domain.IDString()).Scan(&bundles, &ours)
	if isUndefinedTable(err) {
		return checkMayCreate(ctx, db)
	} else if err != nil {
		return hint.Wrap(fmt.Errorf("the database: %w", err), "check its URL, its password, and the CA that signed its certificate")
	}
	if bundles > 0 && !bytes.Contains(ours, anchor.Raw) {
		return hint.Wrap(errors.New("the database is in use under another root than this server's"),
			"to add a server, run `spirelet-server init --from` with a new backup of one that works, on a host with no %s; otherwise use an empty database", layout.ServerStateDir)
	}
	return nil
}

func checkMayCreate(ctx context.Context, db *sql.DB) error {
	var may bool
	if err := db.QueryRowContext(ctx, `SELECT coalesce(has_schema_privilege(current_schema(), 'CREATE'), false)`).Scan(&may); err != nil {
		return fmt.Errorf("the database: %w", err)
	}
	if !may {
		return hint.Wrap(errors.New("the database's user may not create SPIRE's tables"), "make it the database's owner")
	}
	return nil
}

func openDatabase(connection string) (*sql.DB, error) {
	connector, err := pq.NewConnector(connection)
	if err != nil {
		return nil, fmt.Errorf("the database's URL: %w", err)
	}
	return sql.OpenDB(connector), nil
}

func isUndefinedTable(err error) bool {
	refusal, ok := errors.AsType[*pq.Error](err)
	return ok && refusal.Code.Name() == "undefined_table"
}
