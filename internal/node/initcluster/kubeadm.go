package initcluster

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/initcluster/initconfig"
)

// endpointTimeout is for a load balancer to notice the API server.
const endpointTimeout = 3 * time.Minute

func (m *maker) draftFile() string { return filepath.Join(m.workDir, "draft.yaml") }

// configFile is the operator's configuration with spirelet's settings in it.
func (m *maker) configFile() string { return filepath.Join(m.workDir, "kubeadm.yaml") }

func (m *maker) writeDraft() (initconfig.Draft, error) {
	draft, err := m.File.Draft(m.Flags)
	if err != nil {
		return draft, err
	}
	return draft, os.WriteFile(m.draftFile(), draft.Text, 0o600)
}

// read lets kubeadm validate a file, and fill in its defaults.
func (m *maker) read(ctx context.Context, file string) error {
	text, err := m.capture(ctx, kubeadmProgram, "config", "migrate", "--old-config", file)
	if err != nil {
		return fmt.Errorf("kubeadm does not accept the configuration: %w", err)
	}
	m.resolved, err = initconfig.ParseResolved(text)
	return err
}

// resolve pins the defaults that kubeadm would work out anew for each phase.
func (m *maker) resolve(ctx context.Context) error {
	draft, err := m.writeDraft()
	if err != nil {
		return err
	}
	if draft.HadSecrets {
		m.warn("the file's bootstrapTokens and certificateKey are not used: machines join by attesting")
	}
	if err := m.read(ctx, m.draftFile()); err != nil {
		return err
	}
	r := m.resolved
	m.named = draft.Named
	m.Flags.NodeName, m.Flags.AdvertiseAddress, m.Flags.KubernetesVersion = r.Node.Name, r.Local.Address, r.Version
	// Left to itself, the kubelet may choose an address that is not enrolled.
	m.Flags.NodeIP = r.Node.KubeletArgs.Get("node-ip")
	if address, _ := netip.ParseAddr(m.Flags.NodeIP); m.Flags.NodeIP == "" || address.IsUnspecified() {
		m.Flags.NodeIP = r.Local.Address
	}
	// In a file that has our settings, kubeadm's kube-proxy is off to make room for ours.
	m.kubeProxy = !r.Proxy.Disabled && !r.Skips("addon/kube-proxy") || r.APIServer.Args.Get("client-ca-file") == layout.APIServerCAFile
	return nil
}

// writeConfig adds spirelet's settings.
func (m *maker) writeConfig(ctx context.Context) error {
	if _, err := m.writeDraft(); err != nil {
		return err
	}
	args := []string{"kubeadm-config", m.draftFile(), "--offline", fmt.Sprint("--kube-proxy=", m.kubeProxy)}
	if m.lifetime > 0 {
		args = append(args, "--ttl", m.lifetime.String())
	}
	if dir := m.resolved.Patches.Directory; dir != "" {
		args = append(args, "--patches", dir)
	}
	text, err := m.capture(ctx, m.serverPath, args...)
	if err != nil {
		return err
	}
	if err := os.WriteFile(m.configFile(), text, 0o600); err != nil {
		return err
	}
	return m.read(ctx, m.configFile())
}

func (m *maker) pullImages(ctx context.Context) error {
	_, err := m.capture(ctx, kubeadmProgram, "init", "phase", "preflight", "--config", m.configFile())
	return err
}

func (m *maker) pairs(names ...string) (files []string) {
	for _, name := range names {
		files = append(files, filepath.Join(m.resolved.CertificatesDir, name+".crt"), filepath.Join(m.resolved.CertificatesDir, name+".key"))
	}
	return files
}

// makeCA comes before the other certificates because the server needs it to admit this machine,
// and only then is the node's name certain.
func (m *maker) makeCA(ctx context.Context) error {
	if err := m.dropUnconfirmed(); err != nil || m.resolved.Skips("certs/ca") {
		return err
	}
	err := m.makeFiles(m.pairs("ca"), func() error {
		return m.show(ctx, kubeadmProgram, "init", "phase", "certs", "ca", "--config", m.configFile())
	})
	if err != nil {
		return err
	}
	m.journal.Unconfirmed = nil
	return m.saveJournal()
}

// makeCertificates runs the phases whose files kubeadm never writes twice. After it, the cluster's settings cannot
// change.
func (m *maker) makeCertificates(ctx context.Context) error {
	files := m.pairs("apiserver", "apiserver-kubelet-client", "apiserver-etcd-client", "front-proxy-ca", "front-proxy-client",
		"etcd/ca", "etcd/server", "etcd/peer", "etcd/healthcheck-client")
	files = append(files, filepath.Join(m.resolved.CertificatesDir, "sa.key"), filepath.Join(m.resolved.CertificatesDir, "sa.pub"))
	for _, name := range []string{"admin", "super-admin", "kubelet", "controller-manager", "scheduler"} {
		files = append(files, filepath.Join(layout.KubernetesDir, name+".conf"))
	}
	err := m.makeFiles(files, func() error {
		for _, phase := range []string{"certs", "kubeconfig"} {
			// If a part is skipped, the rest is left to `kubeadm init`.
			if slices.ContainsFunc(m.resolved.SkipPhases, func(skipped string) bool { return strings.HasPrefix(skipped, phase) }) {
				return nil
			}
			if err := m.show(ctx, kubeadmProgram, "init", "phase", phase, "all", "--config", m.configFile()); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	ca, err := certset.Read(m.root.Path(m.resolved.CAFile()))
	if err != nil {
		return err
	}
	m.journal.Unconfirmed, m.journal.Cluster = nil, m.fixed()
	m.journal.Cluster.CA = identity.CertDigest(ca[0])
	return m.reach(starting)
}

func (m *maker) runKubeadm(ctx context.Context) error {
	// preflight has run already, and would fail on the ports and files of an earlier try. kubelet-finalize would rewrite
	// kubelet.conf in place, for a certificate that the join deletes.
	skipped := append([]string{"preflight", "kubelet-finalize", "show-join-command"}, m.resolved.SkipPhases...)
	err := m.show(ctx, kubeadmProgram, "init", "--config", m.configFile(), "--skip-token-print", "--skip-phases", strings.Join(skipped, ","))
	if err == nil {
		err = m.deleteTokens(ctx)
	}
	if err != nil {
		return err
	}
	m.journal.KubeProxy = m.kubeProxy
	return m.reach(running)
}

// deleteTokens deletes the expired token that kubeadm made. It also shows that the endpoint works.
func (m *maker) deleteTokens(ctx context.Context) error {
	api, err := m.admin()
	if err != nil {
		return err
	}
	defer api.Close()
	query := url.Values{"fieldSelector": {"type=bootstrap.kubernetes.io/token"}}
	request := kubeapi.Request{Method: http.MethodDelete, Path: "/api/v1/namespaces/kube-system/secrets?" + query.Encode()}
	limited, cancel := context.WithTimeout(ctx, endpointTimeout)
	defer cancel()
	var cause error
	err = retry.Poll(limited, retry.Every(time.Second), func() error {
		err := api.Do(limited, request, nil)
		if limited.Err() == nil {
			cause = err
		}
		return err
	})
	if err == nil {
		return nil
	}
	return hint.Wrap(cmp.Or(cause, err), "the API server runs; make %s lead to it, and run the same command again", m.resolved.Endpoint())
}

func (m *maker) admin() (*kubeapi.Client, error) {
	current, err := kubeconfigfile.Read(m.root.Path(layout.AdminKubeconfig))
	if err != nil {
		return nil, err
	}
	return kubeapi.FromKubeconfig(current)
}
