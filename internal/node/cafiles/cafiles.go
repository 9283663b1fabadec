// Package cafiles maintains the CA files with which the kubelet and this host's
// API server verify their clients. It is a step of the rotation loop.
package cafiles

import (
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/process"
)

// Trusted is what the node trusts now.
type Trusted struct {
	// ClusterCA has been granted, and has verified the API server.
	ClusterCA certset.Set
	// Roots are those of the node's own trust domain, never a federated one's.
	Roots certset.Set
	// RootsFromSPIRE says that Roots came from SPIRE in this run. Those on disk may be
	// just the ones that a join line pinned.
	RootsFromSPIRE bool
	// ClientChain is the chain of the kubelet's client certificate, until that expires.
	ClientChain []*x509.Certificate
}

// Keeper maintains one node's CA files.
type Keeper struct {
	Root layout.Root
	Log  *slog.Logger

	kubelet process.Process
	pinned  certset.Set
}

// Keep brings the files up to date. It also returns the CAs that this host's API
// server trusts although the server has not named them.
func (k *Keeper) Keep(now Trusted) (unknown certset.Set, err error) {
	known, err := loadKnown(k.Root)
	if err != nil {
		return nil, err
	}
	// Save first, or after a crash a new CA in a file looks operator-added.
	known = known.learn(now)
	if err := known.save(k.Root); err != nil {
		return nil, err
	}
	k.keepPins(now)
	unknown, err = k.keepAPIServerCA(now, known)
	return unknown, errors.Join(err, k.keepClusterCA(now, known), k.keepClientCA(now, known))
}

// keepPins updates caHashes, so that a node that has lost its bundle does not fall
// back on a revoked root. A failure to write the configuration is only logged.
func (k *Keeper) keepPins(now Trusted) {
	if !now.RootsFromSPIRE || now.Roots.Equal(k.pinned) {
		return
	}
	k.pinned = now.Roots
	if err := config.Repin(k.Root.Path(layout.ConfigFile), now.Roots.Digests()); err != nil {
		k.Log.Warn("caHashes were not brought up to date", "want", now.Roots.Digests(), "error", err)
	}
}

// keepClusterCA passes a change on to a worker's pki/ca.crt, which the kubelet
// uses again after `leave --to-kubeadm`. On a control plane, the operator edits that file.
func (k *Keeper) keepClusterCA(now Trusted, known knownCAs) error {
	if slices.Equal(known.Granted, now.ClusterCA.Digests()) {
		return nil
	}
	current, err := certset.Read(k.Root.Path(layout.ClusterCAFile))
	if err == nil && !controlplane.IsHostOrPrepared(k.Root) && current.HasAny(known.Granted...) {
		if err := k.writeIfChanged(layout.ClusterCAFile, current, certset.Union(now.ClusterCA, current.Without(known.ClusterCAs...))); err != nil {
			return err
		}
	}
	known.Granted = now.ClusterCA.Digests()
	return known.save(k.Root)
}

// writeIfChanged leaves a file with the same CAs alone, since a write causes a restart.
func (k *Keeper) writeIfChanged(path string, current, want certset.Set) error {
	if want.Equal(current) {
		return nil
	}
	_ = atomicfile.RemoveLeftovers(k.Root.Path(path)) // they do no harm
	if _, err := atomicfile.Ensure(k.Root.Path(path), want.PEM(), 0o644, folderMode(path)); err != nil {
		return fmt.Errorf("writing %s: %w", path, err)
	}
	k.Log.Info("CA file changed", "path", path, "added", want.Without(current.Digests()...).Digests(), "dropped", current.Without(want.Digests()...).Digests())
	return nil
}

func folderMode(path string) os.FileMode {
	if path == layout.KubeletClientCAFile {
		return 0o700
	}
	return 0o755
}
