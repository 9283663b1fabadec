package cafiles

import (
	"slices"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

const (
	formatVersion = 1
	maxRemembered = 64
)

// knownCAs lists the CAs that the server has ever named to this node. Only those
// are ever taken out of a file: the operator added any other.
type knownCAs struct {
	Version    int               `json:"version"`
	ClusterCAs []identity.Digest `json:"clusterCAs"`
	Roots      []identity.Digest `json:"roots"`
	// Granted is the cluster CA with which the files were last updated.
	Granted []identity.Digest `json:"granted"`
}

// loadKnown treats a damaged file as empty, which errs towards keeping CAs.
func loadKnown(root layout.Root) (knownCAs, error) {
	m, err := versioned.ReadOrZero[knownCAs](root.Path(layout.KnownCAsFile), formatVersion)
	m.Version = formatVersion
	return m, err
}

func (m knownCAs) save(root layout.Root) error {
	return versioned.Write(root.Path(layout.KnownCAsFile), m)
}

// learn adds the CAs trusted now. If no root is known, the node has joined another
// server. The former server's roots are then forgotten, so that they are not removed.
func (m knownCAs) learn(now Trusted) knownCAs {
	if !now.Roots.HasAny(m.Roots...) {
		m.Roots = nil
	}
	m.Roots, m.ClusterCAs = appendNew(m.Roots, now.Roots.Digests()), appendNew(m.ClusterCAs, now.ClusterCA.Digests())
	return m
}

func (m knownCAs) all() []identity.Digest { return slices.Concat(m.ClusterCAs, m.Roots) }

func appendNew(known, more []identity.Digest) []identity.Digest {
	known = slices.Clone(known)
	for _, digest := range more {
		if !slices.Contains(known, digest) {
			known = append(known, digest)
		}
	}
	return known[max(0, len(known)-max(maxRemembered, len(more))):]
}
