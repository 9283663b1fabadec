package holdings

import (
	"crypto/x509"
	"encoding/pem"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/certset"
	"github.com/spirelet/spirelet/internal/controlplane"
	"github.com/spirelet/spirelet/internal/dropin"
	"github.com/spirelet/spirelet/internal/identity"
	"github.com/spirelet/spirelet/internal/kubelet"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/process"
	"github.com/spirelet/spirelet/internal/state"
)

// kubeadm's own clients of the API server.
var kubeconfigs = []string{
	"/etc/kubernetes/admin.conf", "/etc/kubernetes/super-admin.conf",
	"/etc/kubernetes/controller-manager.conf", "/etc/kubernetes/scheduler.conf",
}

type gathering struct {
	Holdings
	root layout.Root
	cas  certset.Set
}

// gather reads the node's files. Whether they are loaded is for the caller to add.
func gather(root layout.Root, granted state.State) *gathering {
	g := &gathering{Holdings: Holdings{Version: formatVersion}, root: root}
	g.trust(layout.BundleFile)
	g.trust(layout.KubeletCAFile)
	if running, ok := kubelet.Running(root); !ok {
		g.trust(layout.KubeletClientCAFile)
	} else if file, _ := dropin.Value(running.Args, dropin.ClientCAFlag); file != "" {
		g.trust(file)
	} else if auth, _ := kubelet.ReadAuth(root, running.Args); auth.ClientCAFile != "" {
		g.trust(auth.ClientCAFile)
	}
	if granted.Has(identity.KubeProxy) {
		g.trust(layout.KubeProxyCAFile)
	}
	g.controlPlane(granted)
	for _, path := range credentialFiles(granted) {
		g.useFile(path)
	}
	return g
}

func credentialFiles(granted state.State) (paths []string) {
	for _, role := range slices.Concat(granted.Needed(), granted.Named()) {
		paths = append(paths, layout.CredentialFile(role))
	}
	return paths
}

func (g *gathering) controlPlane(granted state.State) {
	apiServer := controlplane.RunningAPIServer(g.root, controlplane.ClientCAFlag)
	if apiServer.PID == 0 && !controlplane.Named(g.root) {
		return
	}
	g.trust(layout.APIServerCAFile)
	local, _ := certset.Read(g.root.Path(layout.ClusterCAFile))
	plane := &ControlPlane{CA: local.Digests()}
	g.ControlPlane = plane
	for _, address := range granted.Addresses {
		plane.Addresses = append(plane.Addresses, address.String())
	}
	if address, _ := dropin.Value(apiServer.Args, "advertise-address"); address != "" && !slices.Contains(plane.Addresses, address) {
		plane.Addresses = append(plane.Addresses, address)
	}
	if apiServer.PID == 0 {
		g.Pending = append(g.Pending, "the API server")
	}
	if file, _ := dropin.Value(apiServer.Args, "kubelet-client-certificate"); file != "" {
		g.useFile(file)
	}
	for _, path := range kubeconfigs {
		conf, _ := kubelet.ReadKubeconfig(g.root.Path(path)) // not every host has each
		g.use(path, parseChain(conf.ClientCert))
	}
	written, err := os.Stat(g.root.Path(layout.ClusterCAFile))
	for _, program := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		older := func(p process.Process) bool { return p.Started.Before(written.ModTime()) }
		if err == nil && slices.ContainsFunc(process.Find(g.root, program), older) {
			plane.Older = append(plane.Older, program)
		}
	}
}

func (g *gathering) trust(path string) {
	cas, _ := certset.Read(g.root.Path(path)) // a damaged file trusts nothing
	g.Trusts, g.cas = append(g.Trusts, Trust{path, cas.Digests()}), certset.Union(g.cas, cas)
}

func (g *gathering) useFile(path string) {
	text, _ := os.ReadFile(g.root.Path(path)) // a missing one depends on nothing
	g.use(path, parseChain(text))
}

func (g *gathering) use(what string, chain []*x509.Certificate) {
	if ca := g.cas.Anchor(chain); ca != nil {
		g.Uses = append(g.Uses, Use{what, identity.CertDigest(ca)})
	}
}

func parseChain(text []byte) (chain []*x509.Certificate) {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if cert, err := x509.ParseCertificate(block.Bytes); err == nil {
			chain = append(chain, cert)
		}
	}
	return chain
}
