//go:build lab

package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
)

// TestRotation runs attested nodes on certificates that last a minute. Faults
// cause 401s of their own, so they come after the subtests that count those.
func TestRotation(t *testing.T) {
	node1, node2, node3, node4, unenrolled := lab.Node(1), lab.Node(2), lab.Node(3), lab.Node(4), lab.Node(5)
	nodes := []lab.Host{node1, node2, node3, node4}

	ctx, l := t.Context(), newLab(t)
	must(t, l.Up(ctx, lab.Cluster{Nodes: len(nodes), TTL: time.Minute, ServingTTL: time.Minute, NoJoin: true}))
	must(t, l.Boot(ctx, unenrolled))
	must(t, l.InstallProduct(ctx, unenrolled))
	pinPCR7(t, node3)
	must(t, l.Join(ctx, nodes...))
	joined := time.Now()
	first := awaitHealthy(t, node1, time.Minute)
	firstClientPEM := sh(t, node1, "cat "+layout.KubeletClientFile)
	must(t, node1.RunPod(ctx, "web"))

	together(t, map[string]func(*testing.T){
		"the node is Ready under its name, with no token and no CSR": func(t *testing.T) { testTokenless(t, node1) },
		"kube-proxy programs a Service after its first certificate expired": func(t *testing.T) {
			testService(t, node1, credential(t, first, identity.KubeProxy))
		},
		"logs and exec work after the first serving certificate expired": func(t *testing.T) {
			testLogsAndExec(t, credential(t, first, identity.KubeletServing))
		},
		"five rotations go unnoticed, and each was attested": func(t *testing.T) { testRotations(t, nodes, joined) },
		"an unknown TPM is refused":                          func(t *testing.T) { testUnknownTPM(t, unenrolled) },
		"a wrong policy is reported and changes nothing":     func(t *testing.T) { testWrongPolicy(t, node2) },
	})
	together(t, map[string]func(*testing.T){
		"an expired certificate gets a 401 that the lab sees": func(t *testing.T) {
			testExpiredCertificate(t, node1, firstClientPEM, credential(t, first, identity.KubeletClient))
		},
		"another process on the node gets no SVID":         func(t *testing.T) { testOtherProcess(t, node1) },
		"the serving certificate has no node's rights":     func(t *testing.T) { testServingRights(t, node1) },
		"a foreign SVID with a DNS name is nobody":         func(t *testing.T) { testForeignSVID(t, node1) },
		"the node's certificate cannot get a CSR approved": func(t *testing.T) { testNoCSR(t, node1) },
		"a wrong configuration touches no credential":      func(t *testing.T) { testWrongConfiguration(t, node2) },
	})
	together(t, map[string]func(*testing.T){
		"without its TPM a node gets nothing, then recovers": func(t *testing.T) {
			testTPMFault(t, node1, node1.RemoveTPM, status.CodeAttestationFailed, lab.TPMSocket)
		},
		"with another TPM a node gets nothing, then recovers": func(t *testing.T) {
			testTPMFault(t, node2, node2.ReplaceTPM, "not-enrolled", "TPM")
		},
		"with PCR 7 changed a node gets nothing, then recovers": func(t *testing.T) {
			testTPMFault(t, node3, func(ctx context.Context) error { return node3.ExtendPCR(ctx, 7) }, "boot-profile", "PCR 7")
		},
		"a node that was off past every lifetime comes back": func(t *testing.T) { testPowerCut(t, node4) },
	})
	t.Run("the node's plugin is back within 15 s of being killed", func(t *testing.T) {
		testPluginDeath(t, node1, layout.AgentUnit, node1)
	})
	t.Run("the server's plugin is back within 15 s of being killed", func(t *testing.T) {
		testPluginDeath(t, cp, layout.ServerUnit, node1)
	})
}

func testTokenless(t *testing.T, node lab.Host) {
	user := sh(t, node, "kubectl --kubeconfig "+layout.KubeletKubeconfig+" auth whoami")
	must(t, holds(user, "system:node:"+node.String(), "system:nodes", "spirelet:nodes"))
	must(t, holds(sh(t, cp, "kubectl get node "+node.String()), " Ready "))
	must(t, holds(sh(t, cp, "kubectl get pod web --output wide"), "Running", node.String()))
	if tokens := sh(t, cp, "kubectl get secrets -A --field-selector type=bootstrap.kubernetes.io/token -o name"); tokens != "" {
		t.Errorf("the cluster has bootstrap tokens: %s", tokens)
	}
	expectNoCSR(t)
}

func expectNoCSR(t *testing.T) {
	t.Helper()
	if requests := sh(t, cp, "kubectl get csr -o name"); requests != "" {
		t.Errorf("the cluster has CSRs: %s", requests)
	}
}

func testService(t *testing.T, node lab.Host, first status.Credential) {
	awaitExpiry(t, first.NotAfter)
	address := sh(t, cp, "kubectl expose pod web --port 80 --target-port 8080 -o jsonpath={.spec.clusterIP}")
	eventually(t, 30*time.Second, "the Service answers", func(ctx context.Context) error {
		page, err := node.Run(ctx, "curl", "--silent", "--show-error", "--max-time", "2", address)
		if err != nil {
			return err
		}
		return holds(page, "hello from web")
	})
}

func testLogsAndExec(t *testing.T, first status.Credential) {
	must(t, holds(sh(t, cp, "ps -o args= -C kube-apiserver"), "--kubelet-certificate-authority="))
	try := func() {
		// At these lifetimes the kubelet is restarted every minute, and its port is
		// closed for a moment. Any other error, above all a certificate's, fails the test.
		eventually(t, 15*time.Second, "the kubelet listens", func(ctx context.Context) error {
			out, err := cp.Shell(ctx, "kubectl logs web; kubectl exec web -- echo hello from exec")
			if err != nil && strings.Contains(err.Error(), "connection refused") {
				return err
			}
			must(t, err)
			must(t, holds(out, "hello from web", "hello from exec"))
			return nil
		})
	}
	try()
	awaitExpiry(t, first.NotAfter)
	try()
}

func testRotations(t *testing.T, nodes []lab.Host, joined time.Time) {
	ctx := t.Context()
	const containers = `kubectl get pod web -o jsonpath='{.status.containerStatuses[*].containerID}'`
	before := sh(t, cp, containers)
	for _, node := range nodes {
		for _, role := range []identity.Role{identity.KubeletClient, identity.KubeletServing, identity.KubeProxy} {
			awaitRotations(t, node, role, joined, 5)
		}
	}

	refused, err := cp.Unauthorized(ctx, time.Time{})
	must(t, err)
	if len(refused) > 0 {
		t.Errorf("the API server answered 401:\n%s", strings.Join(refused, "\n"))
	}
	if after := sh(t, cp, containers); after != before || before == "" {
		t.Errorf("the pod's container was %q, and is %q", before, after)
	}
	pods := sh(t, cp, `kubectl get pods -A -l tier!=control-plane -o jsonpath='{range .items[*].status.containerStatuses[*]}{.name} ready={.ready} restarts={.restartCount}{"\n"}{end}'`)
	if strings.Count(pods, "ready=true restarts=0") != len(nodes)+1 {
		t.Errorf("want our pod and a kube-proxy on each node, never restarted; got:\n%s", pods)
	}
	expectNoCSR(t)
	for _, node := range nodes {
		notReady, err := node.NotReady(ctx, joined)
		must(t, err)
		if len(notReady) > 0 {
			t.Errorf("%s was not Ready:\n%s", node, strings.Join(notReady, "\n"))
		}
		expectAttested(t, node)
		if kubeletReloads() {
			expectNoKubeletRestart(t, node, joined)
		}
	}
}

// kubeletReloads reports whether the lab's kubelets serve a new certificate without a restart.
func kubeletReloads() bool { return version.MustParseGeneric(kubetest.Version()).Minor() >= 36 }

func expectNoKubeletRestart(t *testing.T, node lab.Host, since time.Time) {
	t.Helper()
	if starts, err := node.JournalLines(t.Context(), layout.KubeletUnit, since, "systemd[1]: Started"); err != nil || len(starts) > 0 {
		t.Errorf("the kubelet on %s was restarted: %v\n%s", node, err, strings.Join(starts, "\n"))
	}
}

// expectAttested checks the daemon's log against the files before it and the
// server's log behind it.
func expectAttested(t *testing.T, node lab.Host) {
	t.Helper()
	onDisk := awaitHealthy(t, node, time.Minute).Credentials
	installs, err := node.Installs(t.Context(), time.Time{})
	must(t, err)
	verified, err := node.VerifiedKeys(t.Context(), time.Time{})
	must(t, err)

	used := map[lab.Install]bool{}
	for _, install := range installs {
		if !verified[install.Keys] {
			t.Errorf("%s installed %+v, for which the server verified no attestation", node, install)
		}
		check := lab.Install{Role: install.Role, Keys: install.Keys}
		if used[check] {
			t.Errorf("%s installed %+v on an attestation that had served for an earlier one", node, install)
		}
		used[check] = true
	}
	for _, c := range onDisk {
		if err := holds(fmt.Sprint(installs), c.Serial); err != nil {
			t.Errorf("%s has a %s certificate that it did not log: %v", node, c.Name, err)
		}
	}
	t.Logf("%s installed %d certificates, on %d attestations", node, len(installs), len(verified))
}

func testExpiredCertificate(t *testing.T, node lab.Host, pem string, first status.Credential) {
	awaitExpiry(t, first.NotAfter)
	since := time.Now()
	must(t, node.WriteFile(t.Context(), "/root/expired.pem", pem, 0o600))
	shFails(t, node, kubectlAs("/root/expired.pem")+"get --raw /api/v1/nodes/"+node.String(), "logged in")
	eventually(t, 10*time.Second, "the 401 is logged", func(ctx context.Context) error {
		refused, err := cp.Unauthorized(ctx, since)
		must(t, err)
		return holds(strings.Join(refused, "\n"), "expired")
	})
}
