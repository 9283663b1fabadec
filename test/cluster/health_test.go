//go:build lab

package cluster

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestANodeReadsAndWritesItsHealthWithTheKubeletsRightsAlone(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	ctx, spire, root := t.Context(), svidtest.NewCA(t), layout.Root(t.TempDir())
	cluster, client := kubetest.Start(t, kubetest.Options{ClientRoots: []byte(spire.PEM())}), spire.Node("node1", identity.KubeletClient, time.Hour)
	api := health.API{Connect: func() (*kubeapi.Client, string, error) {
		api, err := kubeapi.New(cluster.URL, cluster.ServerCA.PEM, client.TLS())
		return api, "node1", err
	}}
	shows := func(line string, want ...string) {
		t.Helper()
		out := cluster.Kubectl("", line)
		for _, part := range want {
			if !strings.Contains(out, part) {
				t.Errorf("kubectl %s lacks %q:\n%s", line, part, out)
			}
		}
	}

	if _, err := api.Node(ctx); !errors.Is(err, health.ErrNoNode) {
		t.Fatalf("without a Node: %v", err)
	}
	cluster.Kubectl(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node1"}, "status": {"conditions": [{"type": "Ready", "status": "Unknown"}],
		"addresses": [{"type": "Hostname", "address": "node1"}, {"type": "InternalIP", "address": "10.0.0.1"}, {"type": "InternalIP", "address": "10.0.0.2"}]}}`, "create -f -")
	spiretest.Eventually(t, "the Node", func() bool {
		node, err := api.Node(ctx)
		return err == nil && node.Silent && node.Address == netip.MustParseAddr("10.0.0.1")
	})
	if has, err := api.HasKubeProxy(ctx); has || err != nil {
		t.Errorf("without a pod: %t, %v", has, err)
	}
	cluster.Kubectl(fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "namespace": "kube-system", "labels": {"k8s-app": "kube-proxy"},
		"ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": %q, "uid": "u"}]},
		"spec": {"nodeName": "node1", "containers": [{"name": "c", "image": "i"}]}}`, layout.KubeProxyDaemonSet), "create -f -")
	spiretest.Eventually(t, "the pod", func() bool { has, err := api.HasKubeProxy(ctx); return has && err == nil })
	cluster.Kubectl("", "-n kube-system delete pod p --wait=false")
	spiretest.Eventually(t, "the pod's end", func() bool { has, err := api.HasKubeProxy(ctx); return !has && err == nil })

	files := sink.New(root)
	check(errors.Join(files.Put(layout.KubeletClientFile, client.PEM()), files.Put(layout.KubeletDropIn, nil),
		files.Put(layout.KubeletKubeconfig, kubelet.Kubeconfig(cluster.URL, config.ModeExec))))
	look := func() *health.Monitor {
		monitor := health.New(health.Config{
			Root: root, Log: slog.New(slog.DiscardHandler), Cluster: api, Report: func() (none status.Report) { return none },
			Served: func(context.Context) ([]*x509.Certificate, error) { return client.Chain(), nil },
		})
		monitor.Look(ctx)
		return monitor
	}
	monitor := look()
	for range 2 {
		monitor.Publish(ctx, status.Status{Problems: []status.Problem{{Code: "not-enrolled", Message: "an unknown TPM", Remedy: "enrol it"}}})
	}
	const conditions = "get node node1 -o jsonpath={.status.conditions[*].type}"
	shows(conditions, layout.ReadyCondition)
	shows("describe node node1", "NotEnrolled", "an unknown TPM (not-enrolled); hint: enrol it", "SpireletNotReady")
	shows("get events --field-selector source=spirelet", "Warning", "node/node1")
	shows("events --for node/node1", "SpireletNotReady")

	own, _, err := api.Connect()
	check(err)
	for range 2 { // leave may be run twice
		check(own.Do(ctx, kubeapi.Request{Method: "PATCH", Path: "/api/v1/nodes/node1/status", ContentType: kubeapi.StrategicPatch, Body: []byte(health.RemoveConditionPatch)}, nil))
	}
	if left := cluster.Kubectl("", conditions); left != "Ready" {
		t.Errorf("after leave, the conditions are %q", left)
	}

	cluster.TrustClients(nil)
	spiretest.Eventually(t, "the refusal", func() bool { return look().Has(status.CodeCredentialRefused) })
}
