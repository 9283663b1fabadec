//go:build lab

package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
)

// inTurn runs a subtest that the later ones build on.
func inTurn(t *testing.T, name string, subtest func(*testing.T)) {
	t.Helper()
	if !t.Run(name, subtest) {
		t.FailNow()
	}
}

func expectSame(t *testing.T, what, before, after string) {
	t.Helper()
	if before != after || before == "" {
		t.Errorf("%s changed from\n%s\nto\n%s", what, before, after)
	}
}

func mainPID(t *testing.T, h lab.Host, unit string) string {
	t.Helper()
	return sh(t, h, "systemctl is-active --quiet "+unit+"; systemctl show --value --property MainPID "+unit)
}

// containerOf identifies a run of a pod's container.
func containerOf(t *testing.T, pod string) string {
	t.Helper()
	return sh(t, cp, "kubectl get pod "+pod+" -o jsonpath='{.status.containerStatuses[*].containerID} {.status.containerStatuses[*].state}'")
}

// restartKubelet returns when the new kubelet has renewed its lease.
func restartKubelet(t *testing.T, h lab.Host) {
	t.Helper()
	renewed := "kubectl -n kube-node-lease get lease " + h.String() + " -o jsonpath={.spec.renewTime}"
	sh(t, h, "systemctl daemon-reload; systemctl stop kubelet")
	before := sh(t, cp, renewed)
	sh(t, h, "systemctl start kubelet")
	eventually(t, time.Minute, "the kubelet renews its lease", func(ctx context.Context) error {
		_, err := cp.Shell(ctx, fmt.Sprintf(`test "$(%s)" != %s`, renewed, before))
		return err
	})
}

func kubeletIdentity(t *testing.T, h lab.Host) (user, flags string) {
	t.Helper()
	must(t, h.WaitReady(t.Context()))
	user = sh(t, h, "kubectl --kubeconfig "+layout.KubeletKubeconfig+" auth whoami")
	must(t, holds(user, "system:node:"+h.NodeName()))
	return user, sh(t, h, "ps -o args= -C kubelet")
}

func expectOnSVIDs(t *testing.T, h lab.Host) {
	t.Helper()
	user, flags := kubeletIdentity(t, h)
	must(t, holds(user, "spirelet:nodes"))
	must(t, holds(flags, "--rotate-certificates=false", layout.KubeletServingFile))
	awaitHealthy(t, h, time.Minute)
	if left := sh(t, h, `find /var/lib/kubelet /etc/kubernetes /var/lib/spirelet -name 'kubelet-client*' -o -name bootstrap-kubelet.conf -o -name join.json`); left != "" {
		t.Errorf("%s still has:\n%s", h, left)
	}
}

func expectOnKubeadm(t *testing.T, h lab.Host) {
	t.Helper()
	user, flags := kubeletIdentity(t, h)
	if strings.Contains(user+flags, "spirelet") {
		t.Errorf("the kubelet on %s is\n%s\nwith %s", h, user, flags)
	}
	sh(t, h, "grep /var/lib/kubelet/pki/kubelet-client-current.pem "+layout.KubeletKubeconfig)
	if labels := sh(t, cp, "kubectl get node --show-labels "+h.String()); strings.Contains(labels, layout.KubeProxyLabel) {
		t.Errorf("the Node keeps our label:\n%s", labels)
	}
	expectUninstalled(t, h)
}

func expectUninstalled(t *testing.T, h lab.Host) {
	t.Helper()
	left := sh(t, h, `find /etc/systemd/system /var/lib -maxdepth 2 -name '*spirelet*' ! -name 'spirelet-server*' ! -name `+layout.SyncUnit+`
		ps -o args= -C spirelet,spire-agent || true`)
	if left != "" {
		t.Errorf("%s still has:\n%s", h, left)
	}
}

// expectProxy waits until the node runs one kube-proxy, from the given DaemonSet.
func expectProxy(t *testing.T, h lab.Host, daemonSet string) {
	t.Helper()
	eventually(t, time.Minute, fmt.Sprintf("%s runs only %s", h, daemonSet), func(ctx context.Context) error {
		pods, err := lab.Kubectl(ctx, "get", "pods", "--namespace=kube-system", "--selector=tier!=control-plane", "--field-selector=spec.nodeName="+h.NodeName(),
			`--output=jsonpath={range .items[*]}{.metadata.ownerReferences[0].name} {.status.containerStatuses[0].ready};{end}`)
		if err != nil {
			return err
		}
		processes, err := h.Shell(ctx, "ps -o pid= -C kube-proxy | wc -l")
		if err == nil && (pods != daemonSet+" true;" || processes != "1") {
			err = fmt.Errorf("its pods are %q, with %s processes", pods, processes)
		}
		return err
	})
}

func expectStayedReady(t *testing.T, h lab.Host, since time.Time) {
	t.Helper()
	notReady, err := h.NotReady(t.Context(), since)
	must(t, err)
	if len(notReady) > 0 {
		t.Errorf("%s was not Ready:\n%s", h, strings.Join(notReady, "\n"))
	}
}

// awaitServerDoctor waits until `spirelet-server doctor` passes, and has found the deny list, and each of
// these checks, to be ok. Its exit status alone would allow checks that were skipped.
func awaitServerDoctor(t *testing.T, timeout time.Duration, checks ...string) {
	t.Helper()
	want := []string{"ok       sync ", "ok       deny-list "}
	for _, check := range checks {
		want = append(want, "ok       "+check+" ")
	}
	eventually(t, timeout, "the server's doctor finds no fault", func(ctx context.Context) error {
		report, err := cp.Run(ctx, "spirelet-server", "doctor")
		if err != nil {
			return err
		}
		return holds(report, want...)
	})
}

// What an API server answers to a certificate.
var (
	accepted  = []string{"status 200"}
	denied    = []string{"status 500", "denied-by-spirelet"}
	untrusted = []string{"status 401"}
)

// awaitAnswer reads a path from these hosts' API servers, with the certificate and key in a file on cp.
func awaitAnswer(t *testing.T, file, path string, want []string, servers ...lab.Host) {
	t.Helper()
	began := time.Now()
	eventually(t, 30*time.Second, fmt.Sprintf("%v answer %q to %s", servers, want, file), func(ctx context.Context) error {
		return lab.Each(ctx, servers, func(ctx context.Context, h lab.Host) error {
			answer, err := cp.Run(ctx, "curl", "--silent", "--show-error", "--max-time", "5", "--cacert", layout.ClusterCAFile, "--cert", file,
				"--write-out", `\nstatus %{http_code}`, "https://"+h.String()+":6443"+path)
			return errors.Join(err, holds(answer, want...))
		})
	})
	t.Logf("after %s, %s gets %s", time.Since(began).Round(time.Second), file, want[0])
}
