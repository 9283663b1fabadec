package config

import (
	"slices"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

// Repin makes caHashes name exactly these roots, if the file at path has any.
func Repin(path string, roots []identity.Digest) error {
	stale := func(c Config) bool {
		return len(c.CAHashes) > 0 && !slices.Equal(sortedHashes(c.CAHashes), sortedHashes(roots))
	}
	if current, err := LoadPartial(path); err != nil || !stale(current) {
		return err
	}
	return edit(path, func(old Config, root yamlfile.Value) bool {
		root.Set("caHashes", yamlfile.Strings(sortedHashes(roots)...))
		return stale(old)
	})
}

func sortedHashes(digests []identity.Digest) (hashes []string) {
	for _, digest := range digests {
		hashes = append(hashes, digest.String())
	}
	slices.Sort(hashes)
	return hashes
}
