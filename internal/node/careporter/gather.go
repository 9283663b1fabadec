package careporter

import (
	"crypto/x509"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/base/version"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/protocol/careport"
)

const (
	controllerManagerConf = "/etc/kubernetes/controller-manager.conf"
	schedulerConf         = "/etc/kubernetes/scheduler.conf"
)

// kubeadm's own clients of the API server.
var kubeconfigs = []string{layout.AdminKubeconfig, "/etc/kubernetes/super-admin.conf", controllerManagerConf, schedulerConf}

// components lists the control plane's programs, each with its client certificate. The time of ca.crt alone is not
// enough: a copy may keep an old time, and the certificates are renewed after it.
var components = []struct{ program, certFile string }{
	{"kube-apiserver", "/etc/kubernetes/pki/apiserver-kubelet-client.crt"},
	{"kube-controller-manager", controllerManagerConf},
	{"kube-scheduler", schedulerConf},
}

type reportBuilder struct {
	careport.Report
	root layout.Root
	cas  certset.Set
	// read lists the files that the report was made from.
	read []string
}

// gather reads the node's files. The caller adds which components have yet to load them.
func gather(root layout.Root, granted state.State) *reportBuilder {
	g := &reportBuilder{Report: careport.Report{Version: careport.Version}, root: root, read: []string{layout.StateFile, layout.ClusterCAFile, layout.APIServerCAFile, layout.APIServerManifest, layout.JournalFile}}
	// A node that joined afresh also reports Adopted. It may have been reset and joined again, and copies of its former
	// kubeadm certificate must be denied too.
	g.Adopted, g.Release = joinFinished(root), version.Version
	if client, err := sink.Read(root, identity.KubeletClient); err == nil {
		g.Expires = client.Leaf().NotAfter.UTC()
	}
	g.trust(layout.BundleFile)
	g.trust(layout.KubeletCAFile)
	if running, ok := kubelet.Running(root); !ok {
		g.trust(layout.KubeletClientCAFile)
	} else if file, _ := process.Flag(running.Args, kubelet.ClientCAFlag); file != "" {
		g.trust(file)
	} else if auth, _ := kubelet.ReadAuth(root, running.Args); auth.ClientCAFile != "" {
		g.trust(auth.ClientCAFile)
	}
	if granted.Has(identity.KubeProxy) {
		g.trust(layout.KubeProxyCAFile)
	}
	g.controlPlane(granted)
	g.etcd()
	for _, role := range slices.Concat(granted.Needed(), granted.Named()) {
		g.useFile(layout.CredentialFile(role))
	}
	return g
}

// joinFinished looks for the journal both before and after: a join writes it before kubelet.conf, and a rollback removes it after.
func joinFinished(root layout.Root) bool {
	return !root.Has(layout.JournalFile) && kubelet.Managed(root) && !root.Has(layout.JournalFile)
}

func (g *reportBuilder) controlPlane(granted state.State) {
	apiServer, ok, err := controlplane.APIServerOnCAFile(g.root)
	if !ok && err == nil {
		return
	}
	g.trust(layout.APIServerCAFile)
	local, _ := certset.Read(g.root.Path(layout.ClusterCAFile))
	plane := &careport.ControlPlane{CA: local.Digests()}
	g.ControlPlane = plane
	for _, address := range granted.Addresses {
		plane.Addresses = append(plane.Addresses, address.String())
	}
	if address, _ := process.Flag(apiServer.Args, "advertise-address"); address != "" && !slices.Contains(plane.Addresses, address) {
		plane.Addresses = append(plane.Addresses, address)
	}
	if apiServer.PID == 0 {
		g.Pending = append(g.Pending, "the API server")
	}
	if file, _ := process.Flag(apiServer.Args, "kubelet-client-certificate"); file != "" {
		g.useFile(file)
	}
	for _, path := range kubeconfigs {
		conf, _ := kubelet.ReadKubeconfig(g.root.Path(path)) // not every host has each
		g.use(path, certset.Readable(conf.ClientCert))
	}
	for _, c := range components {
		if running, err := process.Find(g.root, c.program); err != nil || slices.ContainsFunc(running, func(p process.Process) bool {
			return g.startedBefore(p, layout.ClusterCAFile) || g.startedBefore(p, c.certFile)
		}) {
			plane.Older = append(plane.Older, c.program)
		}
	}
}

// etcd reports a member that trusts a SPIRE root. It reads its CA file only at its start.
func (g *reportBuilder) etcd() {
	roots, _ := certset.Read(g.root.Path(layout.BundleFile))
	members, err := process.Find(g.root, "etcd")
	if err != nil {
		g.Pending = append(g.Pending, "etcd")
	}
	for _, member := range members {
		path, _ := process.Flag(member.Args, "trusted-ca-file")
		if !g.readCAs(path).HasAny(roots.Digests()...) {
			continue
		}
		g.trust(path)
		if g.startedBefore(member, path) {
			g.Pending = append(g.Pending, "etcd")
		}
	}
}

func (g *reportBuilder) startedBefore(p process.Process, path string) bool {
	info, err := os.Stat(g.root.Path(path))
	return err == nil && p.Started.Before(info.ModTime())
}

// readCAs takes a damaged file to trust nothing.
func (g *reportBuilder) readCAs(path string) certset.Set {
	text, _ := plainfile.Read(g.root.Path(path))
	cas, _ := certset.Parse(text)
	return cas
}

func (g *reportBuilder) trust(path string) {
	cas := g.readCAs(path)
	g.read = append(g.read, path)
	g.Trusts, g.cas = append(g.Trusts, careport.Trust{File: path, CAs: cas.Digests()}), certset.Union(g.cas, cas)
}

func (g *reportBuilder) useFile(path string) {
	text, _ := plainfile.Read(g.root.Path(path)) // a missing certificate depends on no CA
	g.use(path, certset.Readable(text))
}

func (g *reportBuilder) use(path string, chain []*x509.Certificate) {
	g.read = append(g.read, path)
	if ca := g.cas.Anchor(chain); ca != nil {
		g.Uses = append(g.Uses, careport.Use{File: path, CA: identity.CertDigest(ca)})
	}
}
