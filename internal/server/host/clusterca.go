package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
)

// CAChange is a replacement of the cluster CA that is under way. It is kept apart
// from the policy's file, because kubeadm's ca.crt must hold just one CA.
type CAChange struct {
	Old, New certset.Set
	// Retiring is set once nodes are again granted only the policy's caFile.
	Retiring bool
}

type changeFile struct {
	Version  int    `json:"version"`
	Old      string `json:"old"`
	New      string `json:"new"`
	Retiring bool   `json:"retiring"`
}

// ReadCAChange returns nil if no replacement is under way.
func ReadCAChange(root layout.Root) (*CAChange, error) {
	path := root.Path(layout.ClusterCAChangeFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	stored, err := versioned.Decode[changeFile](path, data, formatVersion)
	if errors.Is(err, versioned.ErrNewer) {
		return nil, err
	}
	old, oldErr := certset.Parse([]byte(stored.Old))
	next, nextErr := certset.Parse([]byte(stored.New))
	if errors.Join(err, oldErr, nextErr) != nil || len(old) == 0 || len(next) != 1 {
		return nil, fmt.Errorf("%s is damaged: it must hold the old cluster CA and the new", path)
	}
	return &CAChange{old, next, stored.Retiring}, nil
}

// Save puts the change in force, from the next attestation on.
func (c CAChange) Save(root layout.Root) error {
	return versioned.Write(root.Path(layout.ClusterCAChangeFile), changeFile{formatVersion, string(c.Old.PEM()), string(c.New.PEM()), c.Retiring})
}

// EndCAChange ends a replacement.
func EndCAChange(root layout.Root) error { return os.Remove(root.Path(layout.ClusterCAChangeFile)) }

// ClusterCA returns what nodes are granted: the policy's file, and during a
// replacement both CAs, in an order that does not change when that file does.
func ClusterCA(root layout.Root, caFile string) (certset.Set, error) {
	named, err := certset.ReadSmall(caFile)
	if err != nil {
		return nil, err
	}
	change, err := ReadCAChange(root)
	if change == nil || change.Retiring {
		return named, err
	}
	return certset.Union(change.Old, change.New, named), nil
}
