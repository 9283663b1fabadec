//go:build lab && e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/node/health"
	"github.com/spirelet/spirelet/internal/node/status"
)

// TestKubeadmRewritesAndResetsAControlPlaneHost has the rows of TestRepairs that differ on such a host.
func TestKubeadmRewritesAndResetsAControlPlaneHost(t *testing.T) {
	ctx, l := t.Context(), newLab(t)
	must(t, l.Up(ctx, lab.Cluster{TTL: time.Minute, ServingTTL: time.Minute}))
	must(t, l.Enroll(ctx, cp))
	must(t, l.Join(ctx, cp))
	appendExample(t, cp, "policy.yaml", layout.PolicyFile)
	writeControlPlaneOutputs(t, cp)
	defer explainFailure(t, cp, time.Now())

	testRewrittenKubeletConf(t, cp)
	sh(t, cp, "test -s "+layout.APIServerKubeletClientFile+"; kubeadm reset --force")
	awaitProblem(t, cp, time.Minute, status.CodeReset)
	// An output that was still kept would be back by now.
	awaitExpiry(t, time.Now().Add(20*time.Second))
	if written := sh(t, cp, "find "+layout.PKIDir+" -type f"); written != "" {
		t.Errorf("after the reset there are:\n%s", written)
	}
}

// TestRepairs gives each node faults that it must repair, or name. TestServerRepair has those that hit every node at once.
func TestRepairs(t *testing.T) {
	type row struct {
		name string
		test func(*testing.T, lab.Host)
	}
	// A row that leaves its node broken comes last.
	rows := map[lab.Host][]row{
		lab.Node(1): {
			{"a frozen agent is restarted", testFrozen(layout.AgentUnit, "$main")},
			{"a frozen plugin is restarted", testFrozen(layout.AgentUnit, "$(ps -o pid= --ppid $main)")},
			{"a frozen daemon is restarted", testFrozen(layout.DaemonUnit, "$main")},
			{"the runtime folder comes back", testDeleted(layout.RunDir)},
			{"the sockets come back", testDeleted(layout.StatusSocket + " " + layout.WorkloadSocket)},
			{"the state folder comes back, and kube-proxy gets it", testDeletedState},
		},
		lab.Node(2): {
			{"a stopped agent is named, and stays stopped", testStoppedAgent},
			{"kubelet.conf is left to its writer", testRewrittenKubeletConf},
			{"a kubelet that cannot start shows on the Node", testKubeletCannotStart},
			{"a frozen kube-proxy is named", testFrozenKubeProxy},
			{"after kubeadm reset nothing is written, and leave removes the condition", testResetAndLeave},
		},
		lab.Node(3): {
			{"the kubelet is held to a granted address", testHeldAddress},
			{"an address of the operator's gets its enroll line", testAddressNotGranted},
			{"an address that the machine loses is named", testLostAddress},
		},
		lab.Node(4): {
			{"the condition is false before the certificate expires, and doctor says why after", testExpiry},
			{"a missing kubelet.conf is named", testMissingKubeletConf},
			{"a machine with another TPM does not use the disk's certificates", testOtherTPM},
		},
	}
	must(t, newLab(t).Up(t.Context(), lab.Cluster{Nodes: len(rows), TTL: time.Minute, ServingTTL: time.Minute}))

	subtests := map[string]func(*testing.T){}
	for node, rows := range rows {
		subtests[node.String()] = func(t *testing.T) {
			for _, row := range rows {
				t.Run(row.name, func(t *testing.T) {
					defer explainFailure(t, node, time.Now())
					awaitHealthy(t, node, 90*time.Second)
					row.test(t, node)
				})
			}
		}
	}
	together(t, subtests)
}

func explainFailure(t *testing.T, node lab.Host, since time.Time) {
	if !t.Failed() {
		return
	}
	out, _ := node.Shell(t.Context(), fmt.Sprintf(`exec 2>&1; set +e; spirelet status; ps -ww -o pid,stat,etime,args -C spirelet,spire-agent,kubelet,kube-proxy
		ls -l %s/* %s/*; journalctl --no-pager -o short-precise --since @%d -u %s | grep -v -e 'credential installed' -e 'attestation passed' | tail -60
		journalctl --no-pager -o short-precise -n 20 -u %s; journalctl --no-pager -o short-precise -n 10 -u kubelet`,
		layout.StateDir, layout.RunDir, since.Unix(), layout.DaemonUnit, layout.AgentUnit))
	condition, _ := readCondition(t.Context(), node)
	t.Logf("%s\n%s", condition, out)
}

func readCondition(ctx context.Context, node lab.Host) (string, error) {
	return lab.Kubectl(ctx, "get", "node", node.String(),
		`--output=jsonpath={range .status.conditions[?(@.type=="`+layout.ReadyCondition+`")]}{.status} {.reason} {.message}{end}`)
}

func awaitCondition(t *testing.T, node lab.Host, want ...string) {
	t.Helper()
	eventually(t, time.Minute, "the Node's condition says so", func(ctx context.Context) error {
		condition, err := readCondition(ctx, node)
		return errors.Join(err, holds(condition, want...))
	})
}

func awaitProblem(t *testing.T, node lab.Host, timeout time.Duration, code string) (problem status.Problem) {
	t.Helper()
	began := time.Now()
	eventually(t, timeout, "status has the problem "+code, func(ctx context.Context) error {
		current, err := node.Status(ctx)
		if i := slices.IndexFunc(current.Problems, func(p status.Problem) bool { return p.Code == code }); i >= 0 {
			problem = current.Problems[i]
			return err
		}
		return errors.Join(err, fmt.Errorf("it has %+v", current.Problems))
	})
	t.Logf("after %s: %+v", time.Since(began).Round(time.Second), problem)
	return problem
}

func awaitScript(t *testing.T, node lab.Host, timeout time.Duration, script string) {
	t.Helper()
	began := time.Now()
	eventually(t, timeout, script, func(ctx context.Context) error {
		_, err := node.Shell(ctx, script)
		return err
	})
	t.Logf("after %s: %s", time.Since(began).Round(time.Second), script)
}

// undo runs a script when the test ends, also after a failure.
func undo(t *testing.T, node lab.Host, script string) {
	t.Cleanup(func() {
		if _, err := node.Shell(context.Background(), script); err != nil {
			t.Error(err)
		}
	})
}

func testFrozen(unit, victim string) func(*testing.T, lab.Host) {
	return func(t *testing.T, node lab.Host) {
		before := mainPID(t, node, unit)
		sh(t, node, "main="+before+"; kill -STOP "+victim)
		// A quarter of the lifetime, and as much again for a busy lab.
		awaitScript(t, node, 30*time.Second, fmt.Sprintf(`pid=$(systemctl show --value --property MainPID %s); test $pid != 0; test $pid != %s`, unit, before))
		awaitRotations(t, node, identity.KubeletClient, time.Now(), 1)
	}
}

func testDeleted(paths string) func(*testing.T, lab.Host) {
	return func(t *testing.T, node lab.Host) {
		awaitScript(t, node, 10*time.Second, "rm -rf "+paths) // a write may come between
		awaitScript(t, node, time.Minute, fmt.Sprintf("test -S %s; test -S %s; spirelet status", layout.StatusSocket, layout.WorkloadSocket))
		awaitRotations(t, node, identity.KubeletClient, time.Now(), 1)
	}
}

func testDeletedState(t *testing.T, node lab.Host) {
	must(t, node.RunPod(t.Context(), "repaired"))
	old := credential(t, awaitHealthy(t, node, time.Minute), identity.KubeProxy)
	testDeleted(layout.StateDir)(t, node)
	must(t, holds(sh(t, node, "journalctl --no-pager -u "+layout.DaemonUnit), "folder restored"))
	awaitExpiry(t, old.NotAfter)
	address := sh(t, cp, "kubectl expose pod repaired --port 80 --target-port 8080 -o jsonpath={.spec.clusterIP}")
	awaitScript(t, node, time.Minute, "curl --silent --show-error --fail --max-time 2 "+address)
	awaitScript(t, cp, time.Minute, "kubectl logs repaired")
	awaitHealthy(t, node, time.Minute)
	if metrics := sh(t, node, "curl --silent 127.0.0.1:9810/metrics | grep restarts_total"); strings.Contains(metrics, `"spirelet"} 0`) {
		t.Errorf("no restart was counted:\n%s", metrics)
	}
}

func testStoppedAgent(t *testing.T, node lab.Host) {
	undo(t, node, "systemctl start "+layout.AgentUnit)
	sh(t, node, "systemctl stop "+layout.AgentUnit)
	awaitScript(t, node, time.Minute, "(spirelet status || true) | grep "+status.CodeAgentUnavailable)
	// A frozen agent would have been restarted in a quarter of the lifetime.
	sh(t, node, "sleep 20; ! systemctl is-active "+layout.AgentUnit)
}

func testRewrittenKubeletConf(t *testing.T, node lab.Host) {
	other := strings.Replace(lab.APIServer, cp.String(), cp.Address(), 1)
	sh(t, node, fmt.Sprintf(`text=$(sed 's|%s|%s|' %s); { sleep 6; echo "$text"; } >%[3]s; sleep 6; grep %[2]s %[3]s`, lab.APIServer, other, layout.KubeletKubeconfig))
}

func testKubeletCannotStart(t *testing.T, node lab.Host) {
	const dropIn = layout.UnitDir + "/kubelet.service.d/99-broken.conf"
	const mend = "rm -f " + dropIn + "; systemctl daemon-reload; systemctl restart kubelet"
	awaitCondition(t, node, "True Ready")
	undo(t, node, "if [ -e "+dropIn+" ]; then "+mend+"; fi")
	must(t, node.WriteFile(t.Context(), dropIn, "[Service]\nExecStart=\nExecStart=/bin/false\n", 0o644))
	sh(t, node, "systemctl daemon-reload; systemctl restart kubelet || true")
	awaitProblem(t, node, time.Minute, status.CodeKubeletDown)
	shFails(t, node, "curl --silent --fail-with-body 127.0.0.1:9810/healthz", status.CodeKubeletDown)
	awaitCondition(t, node, "False KubeletDown", "journalctl -u kubelet")
	awaitScript(t, cp, 10*time.Second, "kubectl describe node "+node.String()+" | grep SpireletNotReady")
	sh(t, node, mend)
	awaitCondition(t, node, "True Ready")
}

func testFrozenKubeProxy(t *testing.T, node lab.Host) {
	pid := strings.TrimSpace(sh(t, node, "ps -o pid= -C kube-proxy"))
	undo(t, node, "kill -CONT "+pid)
	sh(t, node, "kill -STOP "+pid)
	awaitProblem(t, node, time.Minute, status.CodeKubeProxyDown)
}

func testResetAndLeave(t *testing.T, node lab.Host) {
	const output = layout.PKIDir + "/spirelet/admin.pem"
	sh(t, node, "echo 'outputs: {admin: {identity: kubelet-client, pem: "+output+"}}' >>"+layout.ConfigFile+"; spirelet config apply")
	awaitScript(t, node, time.Minute, "test -s "+output)
	sh(t, node, "kubeadm reset --force")
	awaitProblem(t, node, time.Minute, status.CodeReset)
	awaitCondition(t, node, "False Reset")
	if written := sh(t, node, "find "+layout.PKIDir+" -type f"); written != "" {
		t.Errorf("after the reset there are:\n%s", written)
	}
	must(t, holds(sh(t, node, "spirelet leave --yes"), "spirelet-server retire "+node.String()))
	if condition, err := readCondition(t.Context(), node); err != nil || condition != "" {
		t.Errorf("after leave, the condition is %q: %v", condition, err)
	}
	testPlainPreflight(t, node)
}

// testPlainPreflight shows kubeadm a kernel that is too old, which it prints in red. The patch
// fails the join also where the lab skips that check.
func testPlainPreflight(t *testing.T, node lab.Host) {
	said := sh(t, node, "mkdir bad; echo 'maxPods: [' >bad/kubeletconfiguration.yaml; ! setarch --uname-2.6 "+sh(t, cp, "spirelet-server join-command")+" --patches bad 2>&1")
	if !strings.Contains(said, "KERNEL_VERSION: 2.6") || strings.Contains(said, "[0;3") {
		t.Errorf("join said:\n%s", said)
	}
}

// strayAddress is on no network of the lab.
const strayAddress = "198.51.100.7"

func addStrayAddress(t *testing.T, node lab.Host) {
	sh(t, node, fmt.Sprintf("ip address replace %s/32 dev $(ip -o -4 address show to %s | awk '{print $2}')", strayAddress, node.Address()))
}

func awaitAddress(t *testing.T, node lab.Host, timeout time.Duration, address string) {
	t.Helper()
	awaitScript(t, cp, timeout, fmt.Sprintf(`now=$(kubectl get node %s -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}'); echo "$now" >&2; test "$now" = %s`, node, address))
}

func testHeldAddress(t *testing.T, node lab.Host) {
	addStrayAddress(t, node)
	// Without --node-ip, a kubelet reports the address of its name.
	sh(t, node, fmt.Sprintf(`sed -i 's/^%s %s$/%s %[2]s/' /etc/hosts; sed -i -E 's/--node-ip=[^ "]+//' /var/lib/kubelet/kubeadm-flags.env; systemctl restart kubelet`,
		node.Address(), node, strayAddress))
	// The daemon's restart of the kubelet must not start a unit that the kubelet wants.
	must(t, node.WriteFile(t.Context(), layout.UnitDir+"/wanted.service", "[Service]\nExecStart=/bin/sleep infinity\n", 0o644))
	sh(t, node, "systemctl add-wants kubelet.service wanted.service")
	awaitAddress(t, node, time.Minute, strayAddress)
	awaitAddress(t, node, 150*time.Second, node.Address())
	sh(t, node, "! systemctl is-active wanted.service")
	must(t, holds(sh(t, node, "ps -ww -o args= -C kubelet"), "--node-ip="+node.Address(), layout.KubeletServingFile))
	awaitScript(t, cp, time.Minute, "kubectl get --request-timeout=5s --raw /api/v1/nodes/"+node.String()+"/proxy/healthz")
}

func testAddressNotGranted(t *testing.T, node lab.Host) {
	addStrayAddress(t, node)
	sh(t, node, "mkdir -p /etc/default; echo KUBELET_EXTRA_ARGS=--node-ip="+strayAddress+" >/etc/default/kubelet; systemctl restart kubelet")
	awaitAddress(t, node, time.Minute, strayAddress)
	line := regexp.MustCompile(`spirelet-server enroll .*`).FindString(awaitProblem(t, node, time.Minute+health.Tick, status.CodeAddressNotGranted).Remedy)
	must(t, holds(line, strayAddress))
	sh(t, cp, line)
	awaitHealthy(t, node, time.Minute)
}

// testLostAddress follows testAddressNotGranted, which leaves the kubelet on strayAddress.
func testLostAddress(t *testing.T, node lab.Host) {
	sh(t, node, fmt.Sprintf("ip address delete %s/32 dev $(ip -o -4 address show to %[1]s | awk '{print $2}')", strayAddress))
	must(t, holds(awaitProblem(t, node, time.Minute, status.CodeAddressNotGranted).Message, strayAddress, "no longer has"))
	addStrayAddress(t, node)
	awaitHealthy(t, node, time.Minute)
}

func testExpiry(t *testing.T, node lab.Host) {
	ctx := t.Context()
	awaitCondition(t, node, "True Ready")
	// The daemon's check fails at once, where a dropped packet would use up the short lifetime.
	must(t, node.RemoveTPM(ctx))
	t.Cleanup(func() { must(t, node.RestoreTPM(context.Background())) })
	// Only a certificate that still works can have written this.
	awaitCondition(t, node, "False AttestationFailed", lab.TPMSocket)
	stuck, err := node.Status(ctx)
	must(t, err)
	awaitExpiry(t, credential(t, stuck, identity.KubeletClient).NotAfter)
	report, _ := node.Run(ctx, "spirelet", "doctor") // it fails, as it should
	must(t, holds(report, "the kubelet-client certificate expired", status.CodeAttestationFailed, "skipped  api-server "))
	if strings.Contains(report, "client CA file") {
		t.Errorf("doctor blames the API server:\n%s", report)
	}
}

func testMissingKubeletConf(t *testing.T, node lab.Host) {
	undo(t, node, "mv /root/kubelet.conf "+layout.KubeletKubeconfig)
	sh(t, node, "mv "+layout.KubeletKubeconfig+" /root/kubelet.conf")
	must(t, holds(awaitProblem(t, node, time.Minute, status.CodeKubeletDown).Message, layout.KubeletKubeconfig))
}

// To the disk, another TPM is another machine.
func testOtherTPM(t *testing.T, node lab.Host) {
	ctx := t.Context()
	must(t, node.ReplaceTPM(ctx))
	sh(t, node, "echo renamed >/etc/hostname; sync -f /etc; sync -f "+layout.StateDir+"; sync -f /var/lib/swtpm")
	must(t, node.Stop(ctx))
	lease := "kubectl -n kube-node-lease get lease " + node.String() + " -o jsonpath={.spec.renewTime}"
	renewed := sh(t, cp, lease)
	must(t, node.Start(ctx))
	refusal := awaitProblem(t, node, time.Minute, "not-enrolled")
	sh(t, node, "test ! -e "+layout.KubeletClientFile+"; test ! -e "+layout.KubeProxyClientFile)
	expectSame(t, "the node's lease", renewed, sh(t, cp, lease))

	// So it is with a new motherboard. The printed line has the hostname, and the server finds the node's name.
	line := regexp.MustCompile(`spirelet-server enroll renamed .*`).FindString(refusal.Remedy)
	awaitScript(t, cp, 30*time.Second, "spirelet-server nodes --pending | grep renamed")
	must(t, holds(sh(t, cp, "echo y | script --quiet --return --command '"+line+"' /dev/null"), "enrolled "+node.String()))
	awaitHealthy(t, node, 90*time.Second)
}
