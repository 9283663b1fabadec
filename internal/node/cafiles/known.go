package cafiles

import (
	"encoding/json"
	"errors"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const (
	formatVersion = 1
	maxRemembered = 64
)

// memory names the CAs that the server has told this node of, past and present.
// Only those are ever taken out of a file: any other is the site's.
type memory struct {
	Version    int               `json:"version"`
	ClusterCAs []identity.Digest `json:"clusterCAs"`
	Roots      []identity.Digest `json:"roots"`
	// Granted is the cluster CA that the files were last brought up to.
	Granted []identity.Digest `json:"granted"`
}

// recall starts afresh after damage, which errs towards keeping CAs.
func recall(root layout.Root) (memory, error) {
	path := root.Path(layout.KnownCAsFile)
	data, _ := os.ReadFile(path)
	m, err := versioned.Decode[memory](path, data, formatVersion)
	if errors.Is(err, versioned.ErrNewer) {
		return m, err
	}
	m.Version = formatVersion
	return m, nil
}

func (m memory) save(root layout.Root) error {
	data, err := json.MarshalIndent(m, "", "  ")
	if err == nil {
		_, err = atomicfile.Ensure(root.Path(layout.KnownCAsFile), append(data, '\n'), 0o600, 0o700)
	}
	return err
}

// learn adds what is in force. Roots with none in common with the known ones are
// another server's, which has no say over the former one's.
func (m memory) learn(now InForce) memory {
	if !now.Roots.HasAny(m.Roots...) {
		m.Roots = nil
	}
	m.Roots, m.ClusterCAs = remember(m.Roots, now.Roots.Digests()), remember(m.ClusterCAs, now.ClusterCA.Digests())
	return m
}

func (m memory) all() []identity.Digest { return slices.Concat(m.ClusterCAs, m.Roots) }

func remember(known, more []identity.Digest) []identity.Digest {
	known = slices.Clone(known)
	for _, digest := range more {
		if !slices.Contains(known, digest) {
			known = append(known, digest)
		}
	}
	return known[max(0, len(known)-max(maxRemembered, len(more))):]
}
