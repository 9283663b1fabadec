package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const (
	defaultPort = "8081"
	// copiedCAFile holds the cluster CA on a server that is no control-plane host.
	copiedCAFile = layout.ConfigDir + "/cluster-ca.crt"
	// maxEnrollLines is how many Nodes get a line of their own.
	maxEnrollLines = 10
)

// adoptionServer is the server on this host, or the one that it will get.
type adoptionServer struct {
	trustDomain, address, apiServer string
	kubeProxy                       bool
	lifetime                        time.Duration
	// clusterCA is set if the server has no policy yet.
	clusterCA certset.Set
	// runs is set if the server needs no start.
	runs bool
}

func (a *adoption) planServer(ctx context.Context) (s adoptionServer, err error) {
	root := layout.RootFromEnv()
	clusterCA, err := a.client.PodsCA(ctx)
	if err != nil {
		return s, err
	}
	settings, err := host.Load(root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, err
	}
	if settings.Address == "" || !root.Has(layout.PolicyFile) {
		a.trustDomain, a.address = cmp.Or(a.trustDomain, settings.TrustDomain.Name()), cmp.Or(a.address, settings.Address)
		return a.planNewServer(ctx, clusterCA)
	}
	p, err := policy.Load(root.Path(layout.PolicyFile))
	if err != nil {
		return s, err
	}
	s = adoptionServer{trustDomain: settings.TrustDomain.Name(), address: settings.Address, apiServer: p.Cluster.APIServer, kubeProxy: p.Cluster.KubeProxy, lifetime: p.Lifetimes.Client}
	for _, setting := range []struct{ flag, given, has string }{
		{"trust-domain", a.trustDomain, s.trustDomain},
		{"address", a.address, s.address},
		{"api-server", strings.TrimSuffix(a.apiServer, "/"), s.apiServer},
	} {
		if setting.given != "" && setting.given != setting.has {
			return s, hint.Wrap(fmt.Errorf("the server on this host has --%s %s already", setting.flag, setting.has), "leave out --%s", setting.flag)
		}
	}
	if a.ttl != 0 && time.Duration(a.ttl) != s.lifetime {
		return s, hint.Wrap(errors.New("the server on this host has another lifetime already"), "leave out --ttl, and set lifetimes.client in %s", layout.PolicyFile)
	}
	granted, err := host.ClusterCA(root, p.Cluster.CAFile)
	if err != nil {
		return s, hint.Wrap(err, "copy %s from a control-plane host to %s", layout.ClusterCAFile, p.Cluster.CAFile)
	}
	if !granted.HasAny(clusterCA.Digests()...) {
		return s, hint.Wrap(fmt.Errorf("the server on this host is that of another cluster than the one at %s: their CAs differ", a.client.Server), "check the kubeconfig; each cluster needs a server of its own")
	}
	s.runs = settings.ExistingSPIRE || spireAnswers(ctx, root, settings.TrustDomain)
	return s, nil
}

func spireAnswers(ctx context.Context, root layout.Root, domain spiffeid.TrustDomain) bool {
	spire, err := registry.Open(root, domain)
	if err != nil {
		return false
	}
	defer spire.Close()
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	return spire.Await(ctx) == nil
}

func (a *adoption) planNewServer(ctx context.Context, clusterCA certset.Set) (s adoptionServer, err error) {
	s = adoptionServer{address: a.address, clusterCA: clusterCA, lifetime: cmp.Or(time.Duration(a.ttl), policy.DefaultLifetimes().Client)}
	if err := policy.CheckLifetime(s.lifetime); err != nil {
		return s, fmt.Errorf("--ttl: %w", err)
	}
	if _, err := layout.FindSPIRE("spire-server"); err != nil {
		return s, err
	}
	apiServers, err := a.client.APIServers(ctx)
	if err != nil {
		return s, err
	}
	// Not the kubeconfig's URL, which may be a tunnel. A cluster with no endpoint has one API server.
	if s.apiServer, err = policy.ParseAPIServer(cmp.Or(a.apiServer, "https://"+cmp.Or(a.running.Config.Endpoint(), apiServers[0]))); err != nil {
		return s, fmt.Errorf("--api-server: %w", err)
	}
	endpoint, err := url.Parse(s.apiServer)
	if err != nil {
		return s, err
	}
	s.trustDomain = cmp.Or(a.trustDomain, identity.DefaultTrustDomain(endpoint.Hostname()))
	if _, err := spiffeid.TrustDomainFromString(s.trustDomain); err != nil {
		return s, fmt.Errorf("--trust-domain: %w", err)
	}
	if s.address == "" {
		if s.address, err = addressTowards(apiServers[0]); err != nil {
			return s, hint.Wrap(err, "give the HOST:PORT at which nodes reach this host to --address")
		}
	}
	s.kubeProxy, err = a.client.RunsKubeProxy(ctx)
	return s, err
}

// addressTowards returns this host's address on the way to an API server. It sends nothing. The
// cluster's endpoint would not do: that may be a virtual address which this host has only for now.
func addressTowards(apiServer string) (string, error) {
	conn, err := net.Dial("udp", apiServer)
	if err != nil {
		return "", fmt.Errorf("finding this host's address: %w", err)
	}
	defer conn.Close()
	own, err := netip.ParseAddrPort(conn.LocalAddr().String())
	if err != nil || !own.Addr().IsGlobalUnicast() {
		return "", fmt.Errorf("this host reaches the cluster from %s, at which no node can reach it", conn.LocalAddr())
	}
	return net.JoinHostPort(own.Addr().String(), defaultPort), nil
}

func (a *adoption) startServer(ctx context.Context, s adoptionServer) error {
	if s.runs {
		return nil
	}
	args := []string{"init", "--trust-domain", s.trustDomain, "--address", s.address, "--api-server", s.apiServer}
	if s.clusterCA != nil {
		file := layout.RootFromEnv().Path(layout.ClusterCAFile)
		if own, _ := certset.Read(file); !own.HasAny(s.clusterCA.Digests()...) {
			file = layout.RootFromEnv().Path(copiedCAFile)
			if _, err := atomicfile.Ensure(file, s.clusterCA.PEM(), 0o644, 0o755); err != nil {
				return hint.Wrap(err, "run this as root")
			}
		}
		args = append(args, "--cluster-ca", file, "--ttl", s.lifetime.String(), fmt.Sprint("--kube-proxy=", s.kubeProxy))
	}
	// What it prints is advice for those who run the steps themselves.
	if err := a.runStep(ctx, io.Discard, args...); err != nil {
		return err
	}
	a.console(a.cmd).Report("started %s", layout.ServerUnit)
	return nil
}

func (a *adoption) printNextSteps(ctx context.Context) error {
	line, err := nodeCommand("join")
	if err != nil {
		return err
	}
	p, err := policy.Load(layout.RootFromEnv().Path(layout.PolicyFile))
	if err != nil {
		return err
	}
	nodes, err := a.client.NodeStatuses(ctx)
	if err != nil {
		return err
	}
	var hosts, hostLines, workerLines []string
	for _, node := range nodes {
		name, address := node.Metadata.Name, "IP"
		for _, reported := range node.Status.Addresses {
			if ip, err := netip.ParseAddr(reported.Address); err == nil && reported.Type == "InternalIP" && address == "IP" {
				address = ip.WithZone("").String()
			}
		}
		enroll, list := fmt.Sprintf("spirelet-server enroll %s --ek HASH --address %s", name, address), &workerLines
		if node.IsControlPlane() {
			hosts, enroll, list = append(hosts, name), enroll+" --control-plane", &hostLines
		}
		if _, enrolled := p.NodeByName(name); !enrolled {
			*list = append(*list, enroll)
		}
	}
	out := a.cmd.OutOrStdout()
	if unenrolled := append(hostLines, workerLines...); len(unenrolled) > 0 {
		fmt.Fprintln(out, "\nEnrol each machine, with the hash that \"spirelet identity\" prints there. A cloud VM needs a pool instead:")
		for _, enroll := range unenrolled[:min(len(unenrolled), maxEnrollLines)] {
			fmt.Fprintln(out, "  "+cli.Printable(enroll))
		}
		if more := len(unenrolled) - maxEnrollLines; more > 0 {
			fmt.Fprintf(out, "and %d more; \"spirelet-server enroll --from FILE\" takes an inventory.\n", more)
		}
	}
	fmt.Fprintf(out, "\nRun this line on %s, where it restarts the API server, and then on every other node:\n  %s\nThen, here:\n  spirelet-server adopt --finish\n",
		cli.Printable(cmp.Or(strings.Join(hosts, " and "), "each control-plane host")), line)
	return nil
}
