package config

import (
	"errors"
	"slices"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

// Membership is the settings that join writes.
type Membership struct {
	TrustDomain spiffeid.TrustDomain
	Server      string
	CAHashes    []identity.Digest
	// These are left as the file has them when empty.
	Evidence, TPMDevice, MetadataEndpoint string
}

// Save writes m to the file at path, which it creates if need be. The file's
// other settings and its comments stay.
func Save(path string, m Membership) error {
	return edit(path, func(old Config, root yamlfile.Value) (changed bool) {
		if old.TrustDomain != m.TrustDomain {
			root.Set("trustDomain", yamlfile.String(m.TrustDomain.Name()))
			changed = true
		}
		if old.Server != m.Server {
			root.Set("server", yamlfile.String(m.Server))
			changed = true
		}
		if !slices.Equal(old.CAHashes, m.CAHashes) {
			root.Set("caHashes", yamlfile.Strings(hashTexts(m.CAHashes)...))
			changed = true
		}
		if m.Evidence != "" && old.Evidence != m.Evidence {
			root.Set("evidence", yamlfile.String(m.Evidence))
			changed = true
		}
		if m.MetadataEndpoint != "" && old.Metadata.Endpoint != m.MetadataEndpoint {
			root.Ensure("metadata").Set("endpoint", yamlfile.String(m.MetadataEndpoint))
			changed = true
		}
		if m.TPMDevice != "" && old.TPM.Device != m.TPMDevice {
			root.Ensure("tpm").Set("device", yamlfile.String(m.TPMDevice))
			changed = true
		}
		return changed
	})
}

// Forget takes the join line's settings out of the file at path, if there is
// one, and keeps the operator's own settings for the next join.
func Forget(path string) error {
	return edit(path, func(old Config, root yamlfile.Value) bool {
		root.Delete("trustDomain")
		root.Delete("server")
		root.Delete("caHashes")
		return !old.TrustDomain.IsZero() || old.Server != "" || len(old.CAHashes) > 0
	})
}

func edit(path string, change func(old Config, root yamlfile.Value) (changed bool)) error {
	return yamlfile.Update(path, 0o644, func(data []byte, _ bool) ([]byte, error) {
		old, err := parse(path, data)
		if err != nil {
			return nil, err
		}
		file, root, err := yamlfile.ParseOne(path, data)
		if errors.Is(err, yamlfile.ErrEmpty) {
			root = file.AddDocument()
		} else if err != nil {
			return nil, err
		}
		if root.Get("version").IsNull() {
			root.Set("version", yamlfile.Int(1))
		}
		if !change(old, root) {
			return data, nil
		}
		if data, err = file.Bytes(); err != nil {
			return nil, err
		}
		_, err = parse(path, data)
		return data, err
	})
}

// Repin makes caHashes name exactly these roots, if the file at path has any.
func Repin(path string, roots []identity.Digest) error {
	want := hashTexts(roots)
	slices.Sort(want)
	stale := func(c Config) bool {
		return len(c.CAHashes) > 0 && !slices.Equal(slices.Sorted(slices.Values(hashTexts(c.CAHashes))), want)
	}
	if current, err := LoadPartial(path); err != nil || !stale(current) {
		return err
	}
	return edit(path, func(old Config, root yamlfile.Value) bool {
		root.Set("caHashes", yamlfile.Strings(want...))
		return stale(old)
	})
}

func hashTexts(digests []identity.Digest) (hashes []string) {
	for _, digest := range digests {
		hashes = append(hashes, digest.String())
	}
	return hashes
}
