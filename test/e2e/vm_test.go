//go:build lab && vm

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/node/status"
)

// TestVM runs a worker on what the lab's containers lack: firmware, a kernel
// with a TPM driver, cgroup v2 and AppArmor.
func TestVM(t *testing.T) {
	ctx, l := t.Context(), newLab(t)
	guest, err := l.NewGuest(ctx, lab.Node(1))
	must(t, err)
	vm := vmWorker{guest}
	t.Cleanup(func() {
		if t.Failed() {
			ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
			defer cancel()
			vm.Dump(ctx, t.Output())
		}
	})
	// An emulated CPU cannot keep up with the other scenarios' lifetimes.
	must(t, l.Up(ctx, lab.Cluster{TTL: 5 * time.Minute}))

	inTurn(t, "the guest has Secure Boot, a TPM, cgroup v2 and AppArmor", vm.testPlatform)
	inTurn(t, "the deb installs, and the printed line joins it", vm.testJoin)
	inTurn(t, "a pod runs under AppArmor, and the API server reaches the kubelet", vm.testPod)
	inTurn(t, "the server reads Secure Boot as on", func(t *testing.T) { vm.awaitRecord(t, "attested", "on") })
	inTurn(t, "it rotates", vm.testRotation)
	inTurn(t, "a boot profile is learned and enforced", vm.testLearnBoot)
	inTurn(t, "it works again after a reboot", vm.testReboot)
	inTurn(t, "it is refused once Secure Boot is off", vm.testSecureBootOff)
}

type vmWorker struct{ *lab.Guest }

func (vm vmWorker) testPlatform(t *testing.T) {
	must(t, vm.Start(t.Context(), true))
	for script, want := range map[string]string{
		"cat /sys/firmware/efi/fw_platform_size":      "64",
		"mokutil --sb-state":                          "SecureBoot enabled",
		"stat --format=%F /dev/tpmrm0":                "character special file",
		"stat -f --format=%T /sys/fs/cgroup":          "cgroup2fs",
		"cat /sys/module/apparmor/parameters/enabled": "Y",
	} {
		if got := vm.sh(t, script); got != want {
			t.Errorf("%s printed %q, not %q", script, got, want)
		}
	}
}

func (vm vmWorker) testJoin(t *testing.T) {
	deb, err := vm.Share(t.Context(), newestDeb(t, "spirelet"))
	must(t, err)
	vm.sh(t, "dpkg --install "+deb)
	var machine struct{ EKHash string }
	must(t, json.Unmarshal([]byte(vm.sh(t, "spirelet identity --json")), &machine))
	sh(t, cp, fmt.Sprintf("spirelet-server enroll %s --ek %s --address %s", vm.Host, machine.EKHash, vm.Host.Address()))

	must(t, holds(vm.sh(t, sh(t, cp, "spirelet-server join-command")), vm.Host.String()+" is Ready"))
	vm.expectWorking(t)
	expectNoCSR(t)
	t.Log(vm.sh(t, "spirelet doctor"))
}

func (vm vmWorker) testPod(t *testing.T) {
	eventually(t, lab.GuestTimeout, "kube-proxy runs", func(ctx context.Context) error {
		_, err := lab.Kubectl(ctx, "rollout", "status", "--namespace=kube-system", "daemonset/"+layout.KubeProxyDaemonSet)
		return err
	})
	must(t, vm.Host.RunPod(t.Context(), "web"))
	must(t, holds(sh(t, cp, "kubectl exec web -- cat /proc/1/attr/current"), "(enforce)"))
	sh(t, cp, "kubectl delete pod web")
}

func (vm vmWorker) testRotation(t *testing.T) {
	before := vm.awaitInstalls(t, 1)
	after := vm.awaitInstalls(t, before.Rotations+1)
	if after.Serial == before.Serial {
		t.Errorf("the kubelet still has the certificate %s", before.Serial)
	}
	vm.expectWorking(t)
}

func (vm vmWorker) testLearnBoot(t *testing.T) {
	sh(t, cp, fmt.Sprintf(`spirelet-server policy learn-boot vm --from %[1]s --require-secure-boot --yes
		spirelet-server enroll %[1]s --replace --boot-profile vm`, vm.Host))
}

func (vm vmWorker) testReboot(t *testing.T) {
	must(t, vm.Shutdown(t.Context()))
	must(t, vm.Start(t.Context(), true))
	vm.expectWorking(t)
	vm.awaitRecord(t, "attested", "on")
}

func (vm vmWorker) testSecureBootOff(t *testing.T) {
	must(t, vm.Shutdown(t.Context()))
	since := time.Now()
	must(t, vm.Start(t.Context(), false))
	must(t, holds(vm.sh(t, "mokutil --sb-state"), "SecureBoot disabled"))
	eventually(t, lab.GuestTimeout, "status says why", func(ctx context.Context) error {
		out, err := vm.Shell(ctx, "spirelet status")
		if err == nil {
			t.Fatalf("it says ready:\n%s", out)
		}
		return holds(out, "(boot-profile)", "requires Secure Boot, which is off")
	})
	vm.awaitRecord(t, "refused", "off")
	granted, err := vm.Host.VerifiedKeys(t.Context(), since)
	must(t, err)
	if len(granted) > 0 {
		t.Errorf("the server granted %d rotations", len(granted))
	}
}

// expectWorking checks that this boot has got a certificate, on the units of the
// deb, and that the kubelet renews its lease.
func (vm vmWorker) expectWorking(t *testing.T) {
	t.Helper()
	vm.awaitInstalls(t, 1)
	for _, unit := range []string{layout.AgentUnit, layout.DaemonUnit} {
		want := vm.sh(t, "cat /usr/lib/systemd/system/"+unit)
		// The first line names the file, and drop-ins would follow it.
		_, got, _ := strings.Cut(vm.sh(t, "systemctl cat "+unit), "\n")
		expectSame(t, unit, want, got)
		if restarts := vm.sh(t, "systemctl show --value --property=NRestarts "+unit); restarts != "0" {
			t.Errorf("systemd restarted %s %s times", unit, restarts)
		}
	}
	must(t, holds(vm.sh(t, "kubectl --kubeconfig "+layout.KubeletKubeconfig+" auth whoami"), "spirelet:nodes"))

	renewed := fmt.Sprintf("kubectl -n kube-node-lease get lease %s -o jsonpath={.spec.renewTime}", vm.Host)
	before := sh(t, cp, renewed)
	eventually(t, lab.GuestTimeout, "the kubelet renews its lease", func(ctx context.Context) error {
		_, err := cp.Shell(ctx, fmt.Sprintf(`test "$(%s)" != %s`, renewed, before))
		return err
	})
	must(t, vm.Host.WaitReady(t.Context()))
}

// awaitInstalls waits until the daemon has installed n client certificates for
// the kubelet since it started, and has no problem or warning. It returns the last.
func (vm vmWorker) awaitInstalls(t *testing.T, n int) (client status.Credential) {
	t.Helper()
	eventually(t, lab.GuestTimeout, fmt.Sprintf("the guest is ready, on certificate %d", n), func(ctx context.Context) error {
		current, err := vm.Status(ctx)
		if err == nil && current.Ready && len(current.Warnings) == 0 {
			if client = credential(t, current, identity.KubeletClient); client.Rotations >= n {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("%+v", current))
	})
	return client
}

// awaitRecord waits until `spirelet-server nodes` shows the guest so.
func (vm vmWorker) awaitRecord(t *testing.T, state, secureBoot string) {
	t.Helper()
	eventually(t, time.Minute, "the server shows it", func(ctx context.Context) error {
		out, err := cp.Run(ctx, "spirelet-server", "nodes", "--json")
		var nodes []struct {
			Name, State string
			Boot        struct{ SecureBoot struct{ State string } }
		}
		if err := errors.Join(err, json.Unmarshal([]byte(out), &nodes)); err != nil {
			return err
		}
		for _, node := range nodes {
			if node.Name == vm.Host.String() && node.State == state && node.Boot.SecureBoot.State == secureBoot {
				return nil
			}
		}
		return fmt.Errorf("%s is not %s with Secure Boot %s:\n%s", vm.Host, state, secureBoot, out)
	})
}

func (vm vmWorker) sh(t *testing.T, script string) string {
	t.Helper()
	out, err := vm.Shell(t.Context(), script)
	must(t, err)
	return out
}
