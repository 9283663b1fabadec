package host

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"time"

	"filippo.io/age"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// caFiles are the root's files and those of CA replacements under way. They are restored all or none.
var caFiles = []string{
	layout.NextRootKeyFile, layout.NextRootCertFile, layout.OldRootCertFile, layout.RevokedRootCertFile, layout.ClusterCAChangeFile,
	layout.RootKeyFile, layout.RootCertFile, // last: it is the sign that the root exists
}

var backedUp = append([]string{layout.PolicyFile, layout.ServerConfigFile, layout.ServerEnvironmentFile, layout.DatabasePasswordFile, layout.DatabaseCAFile}, caFiles...)

const maxBackupSize = 1 << 30

var errBackupSize = fmt.Errorf("a backup has at most %d GiB", maxBackupSize>>30)

// Backup has everything needed to restore this server, or to add another. SPIRE's
// own keys are not in it: each server makes its own under the root.
type Backup struct {
	Version  int       `json:"version"`
	Time     time.Time `json:"time"`
	Settings Settings  `json:"settings"`
	// Files are by their paths.
	Files map[string][]byte `json:"files"`
	// ClusterCA has the certificates of the policy's caFile, if that exists.
	ClusterCA []byte            `json:"clusterCA,omitempty"`
	Entries   registry.Snapshot `json:"entries"`

	policy *policy.Policy
	root   authority
}

// MadeBackup is a backup that is ready to be written.
type MadeBackup struct {
	Text []byte
	// Omitted names what it leaves out.
	Omitted []string
	// roots were read before its files, so it has them all.
	roots Roots
}

// NewBackup backs up a running server.
func NewBackup(ctx context.Context, root layout.Root) (made MadeBackup, err error) {
	b := Backup{Version: formatVersion, Time: time.Now().UTC(), Files: map[string][]byte{}}
	if b.Settings, err = Load(root); err != nil {
		return made, err
	}
	if err := b.Settings.RequireManagedSPIRE(); err != nil {
		return made, err
	}
	if made.roots, err = ReadRoots(root); err != nil {
		return made, err
	}
	for _, path := range backedUp {
		if data, err := os.ReadFile(root.Path(path)); err == nil {
			b.Files[path] = data
		} else if !errors.Is(err, fs.ErrNotExist) {
			return made, err
		}
	}
	if err := b.parseFiles(); err != nil {
		return made, fmt.Errorf("a backup could not be restored: %w", err)
	}
	if certificates, err := certset.ReadSmall(b.policy.Cluster.CAFile); err == nil { // a new cluster has none yet
		b.ClusterCA = certificates.PEM()
	}
	if b.Entries, made.Omitted, err = export(ctx, root, b.Settings); err != nil {
		return made, err
	}
	text, err := json.Marshal(b)
	if len(text) >= maxBackupSize {
		return made, hint.Wrap(errBackupSize, "copy the datastore with its own tools")
	}
	made.Text = append(text, '\n')
	return made, err
}

// ReadBackup is ParseBackup for a stream, which may be encrypted for one of the identities.
// It stops at the first byte that is not JSON, so a wrong file is not read whole.
func ReadBackup(r io.Reader, identities []age.Identity, warn func(format string, args ...any)) (*Backup, error) {
	r, encrypted, err := decryptBackup(r, identities)
	if err != nil {
		return nil, err
	}
	if !encrypted && len(identities) > 0 {
		warn("the backup is not encrypted")
	}
	limited := &io.LimitedReader{R: r, N: maxBackupSize + 1}
	decoder := json.NewDecoder(limited)
	var text json.RawMessage
	err = decoder.Decode(&text)
	if err == nil {
		if _, end := decoder.Token(); !errors.Is(end, io.EOF) {
			err = end
			if _, notJSON := errors.AsType[*json.SyntaxError](end); end == nil || notJSON {
				err = errors.New("something follows its end")
			}
		}
	}
	switch _, unreadable := errors.AsType[*fs.PathError](err); {
	case unreadable:
		return nil, err
	case limited.N == 0:
		return nil, errBackupSize
	case errors.Is(err, io.EOF):
		return nil, notABackup(errors.New("it is empty"))
	case err != nil:
		return nil, notABackup(err)
	}
	return ParseBackup(text)
}

func notABackup(cause error) error {
	return hint.Wrap(fmt.Errorf("that is not a complete backup: %w", cause), "`spirelet-server backup FILE` on a server makes one")
}

// ParseBackup reads the text that NewBackup made.
func ParseBackup(text []byte) (*Backup, error) {
	b, err := versioned.Decode[Backup]("the file", text, formatVersion)
	switch {
	case errors.Is(err, versioned.ErrNewer):
		return nil, err
	case err == nil && (b.Version == 0 || b.Settings.TrustDomain.IsZero()):
		err = errors.New("it lacks its version or the trust domain")
	case err == nil:
		err = b.parseFiles()
	}
	if err != nil {
		return nil, notABackup(err)
	}
	return &b, nil
}

func (b *Backup) parseFiles() (err error) {
	pair, err := tls.X509KeyPair(b.Files[layout.RootCertFile], b.Files[layout.RootKeyFile])
	if err != nil {
		return fmt.Errorf("the root: %w", err)
	}
	b.root = authority{pair.Leaf, pair.PrivateKey}
	b.policy, err = policy.Parse(layout.PolicyFile, b.Files[layout.PolicyFile])
	return err
}

func (b *Backup) database() Database {
	return Database{url: b.Settings.Database, pgpass: b.Files[layout.DatabasePasswordFile], ca: b.Files[layout.DatabaseCAFile]}
}

// unpack writes those files that the host lacks, and stages the entries.
func (b *Backup) unpack(root layout.Root, withRoot bool, report FileReport) error {
	place := func(path string, data []byte, mode fs.FileMode) error {
		if data == nil {
			return nil
		}
		return writeIfAbsent(path, data, mode, report)
	}
	if err := errors.Join(
		registry.Stage(root, b.Entries),
		place(root.Path(layout.PolicyFile), b.Files[layout.PolicyFile], 0o644),
		place(root.Path(layout.ServerEnvironmentFile), b.Files[layout.ServerEnvironmentFile], 0o600),
		place(b.policy.Cluster.CAFile, b.ClusterCA, 0o644),
	); err != nil || !withRoot {
		return err
	}
	for _, path := range caFiles {
		if data, ok := b.Files[path]; ok {
			if err := atomicfile.Write(root.Path(path), data, 0o600); err != nil {
				return err
			}
		}
	}
	report(root.Path(layout.RootCertFile), true)
	return nil
}

// keepConfig saves the backup's server.conf beside this host's, if they differ.
// SPIRE does not use it, because it may name the other host's addresses.
func (b *Backup) keepConfig(root layout.Root, warn func(string, ...any)) error {
	path := root.Path(layout.ServerConfigFile)
	own, err := os.ReadFile(path)
	theirs, ok := b.Files[layout.ServerConfigFile]
	if err != nil || !ok || slices.Equal(own, theirs) {
		return err
	}
	warn("the backup's server.conf differs, and is in %s.backup: copy the edits that you need, and restart %s", path, layout.ServerUnit)
	return atomicfile.Write(path+".backup", theirs, 0o600)
}
