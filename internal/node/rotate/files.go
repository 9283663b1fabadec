package rotate

import (
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/cafiles"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/sink"
)

// fileKeeper restores the node's files, and writes those that follow from the
// grant and the roots. None of that is a new credential, so it needs no rotation check.
type fileKeeper struct {
	cfg *Config
	// A fault in the essential files makes the node not ready. One in the named identities' files is
	// only a warning.
	essential, named *sink.Files
	caFiles          *cafiles.Keeper
	kubeletConf      *kubelet.ConfKeeper

	// err and namedErr are what failed in the last keep and keepNamed.
	err, namedErr error
	// unknownCA and unsafeMode are warnings from the last keep.
	unknownCA, unsafeMode error
}

func newFileKeeper(cfg *Config) *fileKeeper {
	return &fileKeeper{
		cfg: cfg, essential: sink.New(cfg.Root), named: sink.New(cfg.Root),
		caFiles:     &cafiles.Keeper{Root: cfg.Root, Log: cfg.Log},
		kubeletConf: &kubelet.ConfKeeper{Root: cfg.Root, Log: cfg.Log, Endpoint: cfg.State.APIServer},
	}
}

// of returns the set that holds a role's credential.
func (k *fileKeeper) of(role identity.Role) *sink.Files {
	if rulesFor(role).essential {
		return k.essential
	}
	return k.named
}

// keep makes the essential files match want.
func (k *fileKeeper) keep(want sink.Installed, rootsFromSPIRE bool) {
	root := k.cfg.Root
	err := errors.Join(k.restore(k.essential), serverconn.SaveBundle(root, want.Roots), sink.LinkBinary(root))
	if want.Credentials[identity.KubeletServing] == nil {
		err = errors.Join(err, sink.EnsurePlaceholder(root, identity.KubeletServing))
	}
	if want.State.Node != "" {
		err = errors.Join(err, k.writeGrant(want), k.writeCAFiles(want, rootsFromSPIRE))
	}
	k.err = errors.Join(err, cafiles.EnsureClientCA(root))
}

func (k *fileKeeper) keepNamed() { k.namedErr = k.restore(k.named) }

func (k *fileKeeper) restore(files *sink.Files) error {
	restored, err := files.Restore()
	for _, path := range restored {
		k.cfg.Log.Warn("file restored", "path", path)
	}
	return err
}

// writeGrant writes the cluster CA, the kubeconfigs and state.json.
func (k *fileKeeper) writeGrant(want sink.Installed) error {
	root, mode, granted := k.cfg.Root, k.cfg.Mode, want.State
	if k.unsafeMode = kubelet.CheckMode(mode, granted); k.unsafeMode != nil {
		mode = config.ModeExec
	}
	if mode == config.ModeFile && want.Credentials[identity.KubeletClient] == nil {
		if err := sink.EnsurePlaceholder(root, identity.KubeletClient); err != nil {
			return err
		}
	}

	if err := k.essential.Put(layout.KubeletCAFile, []byte(granted.ClusterCA)); err != nil {
		return err
	}
	if err := k.kubeletConf.Keep(mode, granted.APIServer); err != nil {
		return err
	}

	if granted.Has(identity.KubeProxy) {
		err := errors.Join(
			k.essential.Put(layout.KubeProxyCAFile, []byte(granted.ClusterCA)),
			k.essential.Put(layout.KubeProxyKubeconfig, kubelet.ProxyKubeconfig(granted.APIServer, mode)))
		if err != nil {
			return err
		}
	}
	// Save last, or after a crash the daemon would not know that kubelet.conf still names the old API server.
	return granted.Save(root)
}

func (k *fileKeeper) writeCAFiles(want sink.Installed, rootsFromSPIRE bool) error {
	clusterCA, err := certset.Parse([]byte(want.State.ClusterCA))
	if err != nil {
		return fmt.Errorf("the granted cluster CA: %w", err)
	}
	trusted := cafiles.Trusted{ClusterCA: clusterCA, Roots: want.Roots.X509Authorities(), RootsFromSPIRE: rootsFromSPIRE}
	if client := want.Credentials[identity.KubeletClient]; unexpired(client, time.Now()) {
		trusted.ClientChain = client.Chain()
	}
	unknown, err := k.caFiles.Keep(trusted)
	k.unknownCA = nil
	if len(unknown) > 0 {
		k.unknownCA = fmt.Errorf("this host's API server trusts %q, %s, which is neither the cluster CA nor a SPIRE root", unknown[0].Subject, unknown.Digests()[0])
	}
	return err
}
