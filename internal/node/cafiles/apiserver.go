package cafiles

import (
	"errors"
	"io/fs"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
)

func (k *Keeper) keepAPIServerCA(now Trusted, known knownCAs) (unknown certset.Set, err error) {
	current, err := certset.Read(k.Root.Path(layout.APIServerCAFile))
	switch {
	case errors.Is(err, fs.ErrNotExist) && !controlplane.ManifestUsesCAFile(k.Root):
		return nil, nil // a worker, or a host after `kubeadm reset`
	case err == nil && !current.HasAny(known.Roots...):
		return nil, nil // the operator ran `control-plane unprepare`, or prepared it for another server
	}
	local, _ := certset.Read(k.Root.Path(layout.ClusterCAFile)) // none where kubeadm's certificatesDir is moved
	want := apiServerCAs(current, local, now, known)
	return want.Without(certset.Union(local, now.ClusterCA).Digests()...).Without(known.Roots...), k.writeIfChanged(layout.APIServerCAFile, current, want)
}

// apiServerCAs decides what an API server trusts. It adds at once. It drops a
// cluster CA only when both the grant and the host's own ca.crt lack it, and a root
// only when SPIRE has revoked it and this node's own certificate does not need it.
func apiServerCAs(current, local certset.Set, now Trusted, known knownCAs) certset.Set {
	kept := current
	if len(local) > 0 {
		kept = kept.Without(known.ClusterCAs...)
	}
	if now.RootsFromSPIRE {
		kept = kept.Without(known.Roots...)
	}
	if own := current.Anchor(now.ClientChain); own != nil {
		kept = append(certset.Set{own}, kept...)
	}
	return certset.Union(local, now.ClusterCA, now.Roots, kept)
}
