package controlplane

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// Trust is the content of layout.APIServerCAFile. The SPIRE roots never go into
// pki/ca.crt: the controller-manager would exit, and every pod would accept any
// SVID as the API server's certificate.
type Trust struct {
	ClusterCA certset.Set
	// Roots are the SPIRE roots.
	Roots certset.Set
	// Prepared says that the file exists.
	Prepared bool
}

// ReadTrust returns the cluster CA, and the other roots that the host trusts now.
func ReadTrust(root layout.Root, clusterCAFile string) (Trust, error) {
	clusterCA, err := certset.Read(root.Path(clusterCAFile))
	if err != nil {
		return Trust{}, hint.Wrap(fmt.Errorf("reading the cluster CA: %w", err),
			"on a cluster's first host, run `kubeadm init phase certs ca` first; on a further one, copy the cluster's certificates here first")
	}
	// While the cluster CA is being replaced, the daemon has added the other one.
	granted, _ := certset.Read(root.Path(layout.KubeletCAFile))
	if granted.HasAny(clusterCA.Digests()...) {
		clusterCA = certset.Union(clusterCA, granted)
	}
	text, err := os.ReadFile(root.Path(layout.APIServerCAFile))
	if errors.Is(err, fs.ErrNotExist) {
		return Trust{ClusterCA: clusterCA}, nil
	} else if err != nil {
		return Trust{}, err
	}
	trusted, err := certset.Parse(text)
	if err != nil {
		return Trust{}, hint.Wrap(fmt.Errorf("%s: %w", layout.APIServerCAFile, err), "if the file is damaged, delete it and run `spirelet control-plane prepare` again")
	}
	return Trust{ClusterCA: clusterCA, Roots: trusted.Without(clusterCA.Digests()...), Prepared: true}, nil
}

// Pin returns a Trust with exactly the pinned roots, and the roots that this
// drops. A pinned root that the server no longer offers stays, because
// certificates under it may still be in use.
func (t Trust) Pin(offered certset.Set, pins []identity.Digest) (next Trust, dropped certset.Set) {
	dropped = t.Roots.Without(pins...)
	kept := t.Roots.Without(certset.Union(dropped, offered).Digests()...)
	return Trust{ClusterCA: t.ClusterCA, Roots: certset.Union(offered, kept)}, dropped
}

// Write replaces the file, which API servers watch, unless it holds the same set.
func (t Trust) Write(root layout.Root) (changed bool, err error) {
	path, want := root.Path(layout.APIServerCAFile), certset.Union(t.ClusterCA, t.Roots)
	if current, _ := certset.Read(path); current.Equal(want) {
		return false, nil
	}
	return atomicfile.Ensure(path, want.PEM(), 0o644, 0o755)
}
