//go:build lab

package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
)

// pinPCR7 puts an enrolled node under a boot profile that holds its PCR 7.
func pinPCR7(t *testing.T, node lab.Host) {
	t.Helper()
	value, err := node.PCR(t.Context(), 7)
	must(t, err)
	hash, err := node.EKHash(t.Context())
	must(t, err)
	sh(t, cp, fmt.Sprintf(`spirelet-server policy accept-boot lab 7=%s
		spirelet-server enroll %s --ek %s --address %s --boot-profile lab --replace`,
		value, node, hash, node.Address()))
}

func testTPMFault(t *testing.T, node lab.Host, fault func(context.Context) error, code, cause string) {
	ctx := t.Context()
	awaitHealthy(t, node, time.Minute)
	must(t, fault(ctx))
	broken := time.Now()
	// A check that passed just before the fault may still install its keys.
	attested, err := node.VerifiedKeys(ctx, time.Time{})
	must(t, err)

	statusSaysWhy := func(ctx context.Context) error {
		out, err := node.Run(ctx, "spirelet", "status")
		if err == nil {
			return errors.New("it says ready")
		}
		return holds(out, "("+code+")", cause)
	}
	eventually(t, time.Minute, "status says why", statusSaysWhy)
	stuck, err := node.Status(ctx)
	must(t, err)
	for _, c := range stuck.Credentials {
		awaitExpiry(t, c.NotAfter)
	}
	must(t, statusSaysWhy(ctx))

	installs, err := node.Installs(ctx, broken)
	must(t, err)
	for _, install := range installs {
		if !attested[install.Keys] {
			t.Errorf("%+v was installed during the fault", install)
		}
	}
	expired, err := node.Status(ctx)
	must(t, err)
	for _, c := range stuck.Credentials {
		if now := credential(t, expired, c.Name); now.Serial != c.Serial {
			t.Errorf("%s changed from %s to %q during the fault", c.Name, c.Serial, now.Serial)
		}
	}

	must(t, node.RestoreTPM(ctx))
	expectRecovery(t, node)
}

// expectRecovery waits until the node is healthy, and its kubelet is at work again.
func expectRecovery(t *testing.T, node lab.Host) {
	t.Helper()
	began := time.Now()
	awaitHealthy(t, node, time.Minute)
	must(t, node.WaitReady(t.Context()))
	pod := "recovered-" + node.String()
	must(t, node.RunPod(t.Context(), pod))
	eventually(t, time.Minute, "the API server trusts the kubelet", func(ctx context.Context) error {
		_, err := lab.Kubectl(ctx, "logs", pod)
		return err
	})
	t.Logf("%s ran a new pod %s after the fault ended", node, time.Since(began).Round(time.Second))
}

func testPowerCut(t *testing.T, node lab.Host) {
	ctx := t.Context()
	awaitHealthy(t, node, time.Minute)
	must(t, node.Stop(ctx))
	off := time.Now()
	eventually(t, 2*time.Minute, "the cluster misses the node", func(ctx context.Context) error {
		notReady, err := node.NotReady(ctx, off)
		must(t, err)
		return holds(strings.Join(notReady, "\n"), "Ready=Unknown")
	})
	awaitExpiry(t, off.Add(time.Minute))
	must(t, node.Start(ctx))
	expectRecovery(t, node)
	expectAttested(t, node)
}

func testPluginDeath(t *testing.T, host lab.Host, unit string, node lab.Host) {
	plugins := func(ctx context.Context) ([]string, error) {
		pids, err := host.Shell(ctx, `ps -eo pid=,unit:64=,args= | awk '$2 == "`+unit+`" && $4 == "plugin" {print $1}'`)
		return strings.Fields(pids), err
	}
	// One process serves each kind of plugin, and the death of any must be noticed.
	all, err := plugins(t.Context())
	must(t, err)
	if len(all) == 0 {
		t.Fatalf("%s has no plugin process", unit)
	}
	for i := range all {
		running, err := plugins(t.Context())
		must(t, err)
		victim := running[i]
		sh(t, host, "kill -KILL "+victim)
		killed := time.Now()
		eventually(t, 15*time.Second, "the plugin is back", func(ctx context.Context) error {
			running, err := plugins(ctx)
			if len(running) != len(all) || slices.Contains(running, victim) {
				return errors.Join(err, fmt.Errorf("the plugins are %v, and were %v", running, all))
			}
			return err
		})
		t.Logf("back after %s", time.Since(killed).Round(time.Second))
	}
	awaitRotations(t, node, identity.KubeletClient, time.Now(), 1)
	awaitHealthy(t, node, time.Minute)
}

// misspell appends an unknown key to a YAML file, and returns what an error must
// say about it. The file is restored when the test ends.
func misspell(t *testing.T, h lab.Host, file string) (complaint []string) {
	t.Helper()
	line := sh(t, h, fmt.Sprintf("cp %s /root/good.yaml; echo 'colour: red' >>%[1]s; wc -l <%[1]s", file))
	t.Cleanup(func() {
		_, err := h.Run(context.Background(), "cp", "/root/good.yaml", file)
		must(t, err)
	})
	return []string{file + ":" + line + ":", "colour"}
}

func awaitComplaint(t *testing.T, h lab.Host, unit string, since time.Time, complaint []string) {
	t.Helper()
	eventually(t, time.Minute, unit+" logs the mistake", func(ctx context.Context) error {
		lines, err := h.JournalLines(ctx, unit, since, complaint[0])
		return errors.Join(err, holds(strings.Join(lines, "\n"), complaint...))
	})
}

func testWrongPolicy(t *testing.T, node lab.Host) {
	since := time.Now()
	complaint := misspell(t, cp, layout.PolicyFile)
	shFails(t, cp, "spirelet-server policy check", complaint...)
	awaitComplaint(t, cp, layout.ServerUnit, since, complaint)
	// The last good policy is still in force.
	awaitRotations(t, node, identity.KubeletClient, time.Now(), 1)
}

func testWrongConfiguration(t *testing.T, node lab.Host) {
	const fingerprint = "stat --format '%n %i %y' " + layout.KubeletDir + "/* " + layout.KubeProxyDir + "/* " + layout.KubeletKubeconfig
	// Cleanups run last first, so this follows the restoring of the file.
	t.Cleanup(func() {
		_, err := node.Run(context.Background(), "systemctl", "restart", layout.DaemonUnit)
		must(t, err)
	})
	sh(t, node, "systemctl stop "+layout.DaemonUnit)
	before, since := sh(t, node, fingerprint), time.Now()

	complaint := misspell(t, node, layout.ConfigFile)
	shFails(t, node, "spirelet config check", complaint...)
	shFails(t, node, "systemctl start "+layout.DaemonUnit)
	awaitComplaint(t, node, layout.DaemonUnit, since, complaint)
	if after := sh(t, node, fingerprint); after != before {
		t.Errorf("the files were\n%s\nand are\n%s", before, after)
	}
}
