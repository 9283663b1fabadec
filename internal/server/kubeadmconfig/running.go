package kubeadmconfig

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/cluster"
)

// maxNamed is how many nodes or edits an error lists.
const maxNamed = 20

// Running is a cluster that kubeadm has set up.
type Running struct {
	client *cluster.Client
	// Config is the ClusterConfiguration that kubeadm stored.
	Config *Config

	// storedTokens is the longest life of a token under the configuration as it was read.
	storedTokens time.Duration
	nodes        []cluster.Node
	// hosts are the control-plane Nodes.
	hosts []host
}

// host is a control-plane Node, with the static pods that its kubelet shows.
type host struct {
	name string
	pods map[string]cluster.StaticPod
}

// apiServerFlags returns none if the host shows no API server.
func (h host) apiServerFlags() cluster.Flags {
	if pod, ok := h.pods[cluster.APIServerPod]; ok {
		return pod.Main().Flags()
	}
	return nil
}

// ReadRunning reads a cluster's configuration.
func ReadRunning(ctx context.Context, client *cluster.Client) (*Running, error) {
	text, err := client.ConfigMapValue(ctx, "kubeadm-config", "ClusterConfiguration")
	if err != nil {
		return nil, err
	}
	config, err := Parse("the kubeadm-config ConfigMap", []byte(text))
	if err != nil {
		return nil, err
	}
	return &Running{client: client, Config: config, storedTokens: LongestToken(config.apiServer().flags())}, nil
}

// survey reads the Nodes and the control plane's pods, once.
func (r *Running) survey(ctx context.Context) error {
	if r.nodes != nil {
		return nil
	}
	nodes, err := r.client.NodeStatuses(ctx)
	if err != nil {
		return err
	}
	var hosts []host
	for _, node := range nodes {
		if node.IsControlPlane() {
			pods, err := r.client.StaticPods(ctx, node.Metadata.Name)
			if err != nil {
				return err
			}
			hosts = append(hosts, host{node.Metadata.Name, pods})
		}
	}
	r.nodes, r.hosts = nodes, hosts
	r.Config.etcdPodTrustsRoot = slices.ContainsFunc(hosts, func(h host) bool {
		pod, ok := h.pods[etcdPod]
		return ok && pod.Main().Flags().Last(etcdTrustFlag) == r.Config.etcdTrustFile()
	})
	return nil
}

// Prepared reports whether every control-plane host is known to have the authorization
// file, because its API server runs with it. Call it after Check.
func (r *Running) Prepared() bool {
	return len(r.hosts) > 0 && !slices.ContainsFunc(r.hosts, func(h host) bool { return !Denies(h.apiServerFlags()) })
}

// Check refuses options that would harm the cluster's nodes, apart from those in except.
func (r *Running) Check(ctx context.Context, o Options, except []string) error {
	if err := r.survey(ctx); err != nil {
		return err
	}
	nodes := slices.DeleteFunc(slices.Clone(r.nodes), func(node cluster.Node) bool { return slices.Contains(except, node.Metadata.Name) })
	if err := checkControlPlaneReports(nodes); err != nil {
		return err
	}
	startsVerifying := o.VerifyKubelets && !r.Config.VerifiesKubelets()
	startsShowingSVID := slices.Contains(o.Identities, KubeletClient) && !r.Config.uses(kubeletClient)
	// The stored configuration may be ahead of the API servers, so an undo is checked whatever it says.
	if !o.Undo && !startsVerifying && !startsShowingSVID {
		return nil
	}
	var kubelets []kubelet
	for _, node := range nodes {
		host := preferredAddress(node, r.Config.addressTypes())
		kubelets = append(kubelets, kubelet{node: node.Metadata.Name, ready: node.Ready(), host: host, port: node.Status.DaemonEndpoints.KubeletEndpoint.Port})
	}
	probe(ctx, kubelets)
	if err := ctx.Err(); err != nil {
		return err
	}
	if o.Undo {
		return checkUndo(kubelets)
	}
	if startsShowingSVID {
		if err := checkAdopted(kubelets); err != nil || !startsVerifying {
			return err
		}
	}

	// The API servers publish their client CA file here, and kubelets will be verified against the same file.
	trusted, err := r.client.ConfigMapValue(ctx, "extension-apiserver-authentication", clientCAFlag)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(trusted))
	return checkVerification(kubelets, roots)
}

// checkControlPlaneReports guards the printed steps. kubeadm learns of a restarted static pod
// from the kubelet's mirror pod, and without that waits five minutes and rolls back.
func checkControlPlaneReports(nodes []cluster.Node) error {
	var silent []string
	for _, node := range nodes {
		if node.IsControlPlane() && node.Silent() {
			silent = append(silent, node.Metadata.Name+": its kubelet has stopped posting its status")
		}
	}
	if len(silent) == 0 {
		return nil
	}
	return hint.Wrap(fmt.Errorf("kubeadm cannot apply a change on a control-plane host whose kubelet does not reach the cluster:\n%s", strings.Join(silent, "\n")),
		"see `spirelet status` there. If its certificates have expired and SPIRE will not be back, first run `spirelet leave --to-kubeadm` there; --except NAME goes ahead without a host")
}

func checkVerification(kubelets []kubelet, roots *x509.CertPool) error {
	return hint.Wrap(refuse(kubelets, "verifying kubelets now would break `kubectl logs` and `exec`", func(k kubelet) error { return k.verify(roots) }),
		"pass --verify-kubelets=false, apply that, adopt every node with `spirelet join`, then run this again; --except NAME goes ahead without a node")
}

// checkAdopted looks at the serving certificate: only a kubelet on spirelet trusts the SPIRE root for clients.
func checkAdopted(kubelets []kubelet) error {
	return hint.Wrap(refuse(kubelets, "an API server with an SVID would lose `kubectl logs` and `exec`", func(k kubelet) error {
		if k.err == nil && !k.onSpirelet() {
			return errors.New("not adopted")
		}
		return k.err
	}), "adopt every node with `spirelet join`, or leave %s out of --identity; --except NAME goes ahead without a node", KubeletClient)
}

// checkUndo ignores a node that is down: backing out must not wait for a dead machine.
func checkUndo(kubelets []kubelet) error {
	return hint.Wrap(refuse(kubelets, "no longer trusting SPIRE would cut off the kubelet", func(k kubelet) error {
		if k.onSpirelet() {
			return errors.New("still on spirelet's certificates")
		}
		if k.ready {
			return k.err
		}
		return nil
	}), "apply --verify-kubelets=false, run `spirelet leave --to-kubeadm` on each node, then run this again; --except NAME goes ahead without a node")
}

// refuse returns an error that names the kubelets with a fault, if any has one.
func refuse(kubelets []kubelet, consequence string, fault func(kubelet) error) error {
	var lines []string
	for _, k := range kubelets {
		if err := fault(k); err != nil {
			lines = append(lines, fmt.Sprintf("%s: %v", k.node, err))
		}
	}
	if len(lines) == 0 {
		return nil
	}
	return fmt.Errorf("%s on %d of %d nodes:\n%s", consequence, len(lines), len(kubelets), shortList(lines))
}

// shortList joins the first maxNamed lines, and counts the rest.
func shortList(lines []string) string {
	if len(lines) <= maxNamed {
		return strings.Join(lines, "\n")
	}
	return fmt.Sprintf("%s\nand %d more", strings.Join(lines[:maxNamed], "\n"), len(lines)-maxNamed)
}

func preferredAddress(node cluster.Node, types []string) string {
	for _, kind := range types {
		for _, a := range node.Status.Addresses {
			if a.Type == kind {
				return a.Address
			}
		}
	}
	return ""
}
