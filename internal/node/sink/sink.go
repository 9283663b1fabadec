// Package sink keeps a node's credential files on disk.
package sink

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

const (
	fileMode = 0o600
	dirMode  = 0o700
)

// Installed is a snapshot of the grant, roots and credentials that the node has in force. It is read-only.
type Installed struct {
	State       state.State
	Roots       *x509bundle.Bundle
	Credentials map[identity.Role]*workload.Credential
}

// Files writes files, and remembers them so that it can restore them.
type Files struct {
	root layout.Root
	kept map[string][]byte
}

// New returns a Files that keeps nothing yet.
func New(root layout.Root) *Files { return &Files{root, map[string][]byte{}} }

// Put replaces the file at one of layout's paths. After an error the old
// content stays, on disk and in memory.
func (f *Files) Put(path string, data []byte) error {
	f.removeLeftovers(path)
	if _, err := atomicfile.Ensure(f.root.Path(path), data, fileMode, dirMode); err != nil {
		return fmt.Errorf("writing %s: %w", f.root.Path(path), err)
	}
	f.kept[path] = data
	return nil
}

// Keep is Put for content that is on disk already.
func (f *Files) Keep(path string, data []byte) {
	f.removeLeftovers(path)
	f.kept[path] = data
}

// ForgetIfDeleted stops keeping a file that somebody has deleted, and reports whether that is so.
func (f *Files) ForgetIfDeleted(path string) bool {
	_, err := os.Lstat(f.root.Path(path))
	deleted := errors.Is(err, os.ErrNotExist)
	if deleted {
		delete(f.kept, path)
	}
	return deleted
}

// removeLeftovers deletes the temporary files of an earlier process. Any that stay do no harm.
func (f *Files) removeLeftovers(path string) {
	if _, known := f.kept[path]; !known {
		_ = atomicfile.RemoveLeftovers(f.root.Path(path))
	}
}

// Restore writes again every file that was deleted or changed since its Put,
// and returns their paths.
func (f *Files) Restore() (restored []string, err error) {
	for _, path := range slices.Sorted(maps.Keys(f.kept)) {
		changed, writeErr := atomicfile.Ensure(f.root.Path(path), f.kept[path], fileMode, dirMode)
		if writeErr != nil {
			err = errors.Join(err, fmt.Errorf("restoring %s: %w", f.root.Path(path), writeErr))
		}
		if changed {
			restored = append(restored, f.root.Path(path))
		}
	}
	return restored, err
}

// Read returns the credential on disk for a role, expired or not.
func Read(root layout.Root, role identity.Role) (*workload.Credential, error) {
	path := root.Path(layout.CredentialFile(role))
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if bytes.HasPrefix(data, []byte(placeholderHeader)) {
		return nil, fmt.Errorf("%s: %w", path, ErrPlaceholder)
	}
	credential, err := workload.Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", path, err)
	}
	if node, _ := identity.ParseID(credential.ID()); node.Role != role {
		return nil, fmt.Errorf("%s holds %s, which is not a %s certificate", path, credential.ID(), role)
	}
	return credential, nil
}

// Named lists the named identities that have a file.
func Named(root layout.Root) (roles []identity.Role) {
	entries, _ := os.ReadDir(root.Path(layout.IdentityDir)) // what cannot be read is issued again
	for _, entry := range entries {
		if role, err := identity.ParseNamed(strings.TrimSuffix(entry.Name(), ".pem")); err == nil {
			roles = append(roles, role)
		}
	}
	return roles
}

// LinkBinary points layout.BinaryLink at this program.
func LinkBinary(root layout.Root) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	link := root.Path(layout.BinaryLink)
	if target, err := os.Readlink(link); err == nil && target == self {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(link), dirMode); err != nil {
		return err
	}
	return renameio.Symlink(self, link)
}
