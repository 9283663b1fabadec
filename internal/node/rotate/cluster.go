package rotate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/cafiles"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/workload"
)

// followCluster puts the last grant in force. A new endpoint or cluster CA
// must work first: one slip in the policy would otherwise cut off every node.
func (l *Loop) followCluster(ctx context.Context, fresh []*workload.Credential) {
	old, next := l.state, l.granted
	moved := old.Node != "" && (next.APIServer != old.APIServer || next.ClusterCA != old.ClusterCA)
	if old.Node == "" {
		l.retry.again = true // now we know which offers are ours
	}
	var trouble error
	if moved {
		if err := l.tryCluster(ctx, fresh); err != nil {
			trouble = fmt.Errorf("the granted API server or cluster CA changed, and does not work from here: %w", err)
			next.APIServer, next.ClusterCA = old.APIServer, old.ClusterCA
		}
	}
	l.warn(cluster, status.CodeClusterUnconfirmed, trouble)
	l.state = next
	for _, role := range identity.Roles() {
		if !next.Has(role) {
			delete(l.refused, role)
			l.clear(subject(role))
		}
	}
}

func (l *Loop) unconfirmed() bool {
	_, is := l.warnings[cluster]
	return is
}

// retuneAgent restarts the agent once a new lifetime is on disk. It would
// otherwise renew on the old schedule, and the node ride out less than promised.
func (l *Loop) retuneAgent(ctx context.Context) {
	target := l.state.AvailabilityTarget()
	if _, unsaved := l.problems[files]; unsaved || target == l.agentTarget {
		return
	}
	l.cfg.Log.Info("restarting the SPIRE agent for a new lifetime", "availabilityTarget", target)
	if err := l.cfg.RestartAgent(ctx); err != nil {
		l.cfg.Log.Error("restarting the SPIRE agent failed", "error", err)
		return
	}
	l.agentTarget = target
}

func (l *Loop) tryCluster(ctx context.Context, fresh []*workload.Credential) error {
	err := errors.New("there is no client certificate to try it with")
	for _, credential := range append([]*workload.Credential{l.installed[identity.KubeletClient]}, fresh...) {
		if credential == nil {
			continue
		}
		if node, _ := identity.ParseID(credential.ID()); node.Role == identity.KubeletClient {
			if err = l.cfg.Confirm(ctx, l.granted, credential, node.Subject().CommonName); err == nil {
				break
			}
		}
	}
	return err
}

// keepFiles restores what was lost, and writes what follows from the grant in
// force. None of it is a new credential, so it needs no check.
func (l *Loop) keepFiles() {
	restored, err := l.files.Restore()
	for _, path := range restored {
		l.cfg.Log.Warn("file restored", "path", path)
	}
	err = errors.Join(err, serverconn.SaveBundle(l.cfg.Root, l.roots), sink.LinkBinary(l.cfg.Root))
	if l.installed[identity.KubeletServing] == nil {
		err = errors.Join(err, sink.EnsurePlaceholder(l.cfg.Root, identity.KubeletServing))
	}
	if l.state.Node != "" {
		err = errors.Join(err, l.writeCluster(), l.keepCAFiles())
	}
	l.note(files, status.CodeWriteFailed, errors.Join(err, cafiles.EnsureClientCA(l.cfg.Root)))
}

func (l *Loop) keepCAFiles() error {
	clusterCA, err := certset.Parse([]byte(l.state.ClusterCA))
	if err != nil {
		return fmt.Errorf("the granted cluster CA: %w", err)
	}
	// The first update from SPIRE replaces the roots that were read from disk.
	now := cafiles.InForce{ClusterCA: clusterCA, Roots: l.roots.X509Authorities(), Whole: l.roots != l.cfg.Roots}
	if l.timeLeft(time.Now()) > 0 {
		now.Own = l.installed[identity.KubeletClient].Chain()
	}
	strangers, err := l.caFiles.Keep(now)
	var doubt error
	if len(strangers) > 0 {
		doubt = hint.Wrap(fmt.Errorf("this host's API server trusts %q, %s, which is neither the cluster CA nor a SPIRE root", strangers[0].Subject, strangers.Digests()[0]),
			"to drop it, run the line from `spirelet-server join-command --control-plane` here")
	}
	l.warn(apiServerCA, status.CodeUnknownCA, doubt)
	return err
}

func (l *Loop) writeCluster() error {
	mode := l.cfg.Mode
	tooShort := kubelet.CheckMode(mode, l.state)
	l.warn(fileMode, status.CodeFileMode, tooShort)
	if tooShort != nil {
		mode = config.ModeExec
	}
	if mode == config.ModeFile && l.installed[identity.KubeletClient] == nil {
		if err := sink.EnsurePlaceholder(l.cfg.Root, identity.KubeletClient); err != nil {
			return err
		}
	}

	if err := l.files.Put(layout.KubeletCAFile, []byte(l.state.ClusterCA)); err != nil {
		return err
	}
	if err := kubelet.MaintainKubeconfig(l.cfg.Root, mode, l.endpoint, l.state.APIServer); err != nil {
		return err
	}
	l.endpoint = l.state.APIServer

	if l.state.Has(identity.KubeProxy) {
		err := errors.Join(
			l.files.Put(layout.KubeProxyCAFile, []byte(l.state.ClusterCA)),
			l.files.Put(layout.KubeProxyKubeconfig, kubelet.ProxyKubeconfig(l.state.APIServer, mode)))
		if err != nil {
			return err
		}
	}
	// Last, so that after a crash the endpoint's move is still ahead of us.
	return l.state.Save(l.cfg.Root)
}
