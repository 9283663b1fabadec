package kubelet

import (
	"context"
	"crypto/x509"
	"math/rand/v2"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/sink"
)

// Observer holds the functions that observe the running kubelet.
type Observer struct {
	// Served returns the chain that the kubelet serves.
	Served func(context.Context) ([]*x509.Certificate, error)
	// Started returns when the kubelet last started.
	Started func(context.Context) (time.Time, error)
	// CAStoppedWorking is as in restart.Inputs.
	CAStoppedWorking func(ctx context.Context, ca []byte) bool
}

// Probe returns a restart.Watcher's probe of the kubelet. Pods keep running through a restart.
func Probe(root layout.Root, observer Observer) func(context.Context) restart.Need {
	// Nodes that booted together should not restart together.
	margin := 0.22 + 0.08*rand.Float64()
	inputs := &restart.Inputs{Root: root, CAFile: layout.KubeletCAFile, Kubeconfig: layout.KubeletKubeconfig, CAStoppedWorking: observer.CAStoppedWorking}
	return func(ctx context.Context) restart.Need {
		if !Managed(root) {
			return restart.Need{Unreachable: true}
		}
		served, err := observer.Served(ctx)
		if err != nil {
			return restart.Need{Unreachable: true}
		}
		serving := servingNeed(root, served, margin)
		if serving.Reason != "" && serving.Since.IsZero() {
			return serving
		}
		if need := inputs.Need(ctx, func() (time.Time, error) { return observer.Started(ctx) }); need.Reason != "" || serving.Reason == "" {
			return need
		}
		return serving
	}
}

func servingNeed(root layout.Root, served []*x509.Certificate, margin float64) restart.Need {
	onDisk, err := sink.Read(root, identity.KubeletServing)
	if err != nil || served[0].Equal(onDisk.Leaf()) {
		return restart.Need{}
	}
	if reason := RestartReason(served[0], onDisk.Leaf(), margin, time.Now()); reason != "" {
		return restart.Need{Reason: reason}
	}
	roots, _ := certset.Read(root.Path(layout.BundleFile)) // without them, there is nothing to compare
	was, is := roots.Anchor(served), roots.Anchor(onDisk.Chain())
	info, err := os.Stat(root.Path(layout.KubeletServingFile))
	switch {
	case is == nil || is == was || err != nil || !time.Now().Before(onDisk.Leaf().NotAfter):
		return restart.Need{}
	case was == nil:
		return restart.Need{Reason: "it serves a certificate under a root that was revoked"}
	}
	return restart.Need{Reason: "it serves a certificate under the former root", Since: info.ModTime()}
}
