package cafiles

import (
	"errors"
	"io/fs"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
)

func (k *Keeper) keepAPIServerCA(now InForce, known memory) (strangers certset.Set, err error) {
	held, err := certset.Read(k.Root.Path(layout.APIServerCAFile))
	switch {
	case errors.Is(err, fs.ErrNotExist) && !controlplane.ManifestUsesCAFile(k.Root):
		return nil, nil // a worker, or a host after `kubeadm reset`
	case err == nil && !held.HasAny(known.Roots...):
		return nil, nil // unprepared, or prepared for another server: the operator's choice
	}
	local, _ := certset.Read(k.Root.Path(layout.ClusterCAFile)) // none where kubeadm's certificatesDir is moved
	want := apiServerCAs(held, local, now, known)
	return want.Without(certset.Union(local, now.ClusterCA).Digests()...).Without(known.Roots...), k.put(layout.APIServerCAFile, held, want)
}

// apiServerCAs decides what an API server trusts. It adds at once. It drops a
// cluster CA only when both the grant and the host's own ca.crt have, and a root
// only when SPIRE has revoked it and this node can do without it.
func apiServerCAs(held, local certset.Set, now InForce, known memory) certset.Set {
	kept := held
	if len(local) > 0 {
		kept = kept.Without(known.ClusterCAs...)
	}
	if now.Whole {
		kept = kept.Without(known.Roots...)
	}
	if own := held.Anchor(now.Own); own != nil {
		kept = append(certset.Set{own}, kept...)
	}
	return certset.Union(local, now.ClusterCA, now.Roots, kept)
}
