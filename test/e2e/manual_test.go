//go:build lab && e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/testkit/doctest"
)

// TestManual types the commands of three pages into a clean lab, and compares
// what they print with what the pages show.
func TestManual(t *testing.T) {
	ctx, l, node := t.Context(), newLab(t), lab.Node(1)
	hosts := []lab.Host{cp, node}
	must(t, l.Boot(ctx, hosts...))
	for name, to := range map[string][]lab.Host{"spirelet": hosts, "spirelet-server": {cp}} {
		deb := newestDeb(t, name)
		must(t, lab.Each(ctx, to, func(ctx context.Context, h lab.Host) error { return h.CopyFile(ctx, deb, "/root/"+filepath.Base(deb)) }))
	}
	// The page asks for "your usual kubeadm configuration".
	must(t, cp.WriteFile(ctx, "/root/kubeadm.yaml", l.KubeadmConfig(), 0o644))

	prompts := map[string]lab.Host{"server": cp, "cp": cp, "node": node}
	reader := doctest.Reader{
		Names: []string{
			"prod.example", lab.TrustDomain, "spire.example:8081", lab.SPIREAddress, "https://cp.example:6443", lab.APIServer,
			"cp1", cp.String(), "10.0.1.2", cp.Address(), "rack1-07", node.String(), "10.0.1.7", node.Address(),
		},
		Run: func(prompt, line string) (string, error) {
			h, known := prompts[prompt]
			if !known {
				return "", fmt.Errorf("no host has the prompt %q", prompt)
			}
			out, err := h.Pipe(ctx, strings.NewReader("y\n"), "bash", "-euo", "pipefail", "-c", "exec 2>&1\n"+line)
			if err == nil && strings.HasPrefix(line, "kubeadm init --config") { // "Set up kubectl as kubeadm tells you"
				err = lab.AfterKubeadmInit(ctx)
			}
			return out, err
		},
	}
	const pod = "web"
	var container string
	expectPodRanOn := func(t *testing.T) {
		t.Helper()
		expectSame(t, "the pod's container", container, containerOf(t, pod))
	}
	expectLogs := func(t *testing.T) {
		t.Helper()
		eventually(t, time.Minute, "the API server reaches the kubelet", func(ctx context.Context) error {
			logs, err := lab.Kubectl(ctx, "logs", pod)
			return errors.Join(err, holds(logs, "hello from "+pod))
		})
	}

	inTurn(t, "bare metal leads from nothing to a Ready node", func(t *testing.T) {
		reader.Follow(t, doctest.Read(t, "docs/start/bare-metal.md").Blocks)
		for _, h := range hosts {
			expectOnSVIDs(t, h)
			expectProxy(t, h, layout.KubeProxyDaemonSet)
		}
		expectNoCSR(t)
		must(t, node.RunPod(t.Context(), pod))
		expectServes(t, cp, node, pod)
		container = containerOf(t, pod)
	})
	inTurn(t, "the emergency procedure needs neither SPIRE nor a TPM", func(t *testing.T) {
		sh(t, cp, "systemctl stop "+layout.ServerUnit+" swtpm")
		sh(t, node, "systemctl stop swtpm")
		reader.Follow(t, doctest.Read(t, "docs/how-to/operate.md").Under(t, "the-emergency-procedure"))
		for _, h := range hosts {
			expectOnKubeadm(t, h)
			expectProxy(t, h, "kube-proxy")
		}
		expectPodRanOn(t)
		shFails(t, cp, "kubectl logs "+pod, "certificate")
	})
	inTurn(t, "backing out leaves a plain kubeadm cluster", func(t *testing.T) {
		apply := doctest.Read(t, "docs/reference/kubeadm.md").Under(t, "applying-a-change")
		for _, step := range doctest.Read(t, "docs/how-to/back-out.md").Under(t, "the-whole-cluster") {
			reader.Follow(t, []doctest.Block{step})
			if strings.Contains(step.Text, "> cluster.yaml") {
				reader.Follow(t, apply)
				expectLogs(t)
			}
		}
		for _, h := range hosts {
			expectOnKubeadm(t, h)
			expectProxy(t, h, "kube-proxy")
			sh(t, h, "test ! -e /usr/bin/spirelet; test ! -e /usr/bin/spirelet-server")
		}
		expectPodRanOn(t)
		left := sh(t, cp, `ps -o args= -C kube-apiserver
			kubectl get -A -o name validatingadmissionpolicies,validatingadmissionpolicybindings,clusterroles,clusterrolebindings,roles,rolebindings,daemonsets,configmaps`)
		if strings.Contains(left, "spirelet") {
			t.Errorf("the cluster still has:\n%s", left)
		}
	})
}
