//go:build lab && e2e

package e2e

import (
	"context"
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

// stopAgent keeps new SVIDs from the daemon, until the result is called.
func stopAgent(t *testing.T, node lab.Host) (start func()) {
	sh(t, node, "systemctl stop "+layout.AgentUnit)
	return func() { sh(t, node, "systemctl start "+layout.AgentUnit) }
}

const credentialHashes = "sha256sum " + layout.KubeletDir + "/* " + layout.KubeProxyDir + "/*"

func testLostFiles(t *testing.T, node lab.Host) {
	freshClient(t, node)
	defer stopAgent(t, node)() // or a rotation could pass for the repair
	before := sh(t, node, credentialHashes)
	sh(t, node, fmt.Sprintf("rm %s; cp %s %s; echo oops >%s", layout.KubeletClientFile, layout.KubeProxyClientFile, layout.KubeletServingFile, layout.KubeProxyKubeconfig))
	eventually(t, time.Minute, "the files are as they were", func(ctx context.Context) error {
		after, err := node.Shell(ctx, credentialHashes)
		return errors.Join(err, holds(after, before))
	})
}

func testStoppedKubelet(t *testing.T, node lab.Host) {
	served := credential(t, awaitHealthy(t, node, time.Minute), identity.KubeletServing)
	sh(t, node, "systemctl stop kubelet")
	awaitExpiry(t, served.NotAfter) // a running kubelet would have been restarted by now
	expectSame(t, "the kubelet's state", "inactive", sh(t, node, "systemctl show --value --property ActiveState kubelet"))
	sh(t, node, "systemctl start kubelet")
}

func testUnwritableDisk(t *testing.T, node lab.Host, fault func(context.Context) error, cause string) {
	awaitHealthy(t, node, time.Minute)
	must(t, fault(t.Context()))
	before := sh(t, node, credentialHashes)
	awaitStatus(t, node, status.CodeWriteFailed, cause, layout.KubeletClientFile)
	expectSame(t, "the files", before, sh(t, node, credentialHashes))

	defer stopAgent(t, node)() // so that there is no new push
	repaired := time.Now()
	must(t, node.MendVolume())
	awaitRotations(t, node, identity.KubeletClient, repaired, 1)
	if left := sh(t, node, "find "+layout.StateDir+" -name '.*'"); left != "" {
		t.Errorf("temporary files are left: %s", left)
	}
}

func testSilentAgent(t *testing.T, node lab.Host) {
	awaitHealthy(t, node, time.Minute)
	must(t, node.CutOff(t.Context(), lab.SPIREPort))
	awaitStatus(t, node, status.CodeRenewalOverdue)
	awaitStatus(t, node, "not ready", status.CodeCredentialExpiring)
	must(t, node.Reconnect(t.Context(), lab.SPIREPort))
	awaitHealthy(t, node, time.Minute)
}

func testLateAgent(t *testing.T, node lab.Host) {
	daemon := mainPID(t, node, layout.DaemonUnit)
	sh(t, node, "systemctl stop "+layout.AgentUnit+"; rm -r "+layout.AgentDir+" $(dirname "+layout.WorkloadSocket+")")
	files := sh(t, node, "ls "+layout.KubeletDir+" "+layout.KubeProxyDir)
	awaitStatus(t, node, status.CodeAgentUnavailable)
	expectSame(t, "the files", files, sh(t, node, "ls "+layout.KubeletDir+" "+layout.KubeProxyDir))

	started := time.Now()
	sh(t, node, "systemctl start "+layout.AgentUnit)
	awaitRotations(t, node, identity.KubeletClient, started, 1)
	awaitHealthy(t, node, time.Minute)
	expectSame(t, "the daemon's process", daemon, mainPID(t, node, layout.DaemonUnit))
}

func testOffThroughNewSigningCA(t *testing.T, node lab.Host) {
	ctx := t.Context()
	signingCA := func() string {
		_, rest, _ := strings.Cut(sh(t, node, "cat "+layout.KubeletClientFile), "-----END CERTIFICATE-----")
		ca, _, _ := strings.Cut(rest, "-----END CERTIFICATE-----")
		return ca
	}
	awaitHealthy(t, node, time.Minute)
	before := signingCA()
	must(t, node.Stop(ctx))
	off := time.Now()
	sh(t, cp, `authority() { /usr/local/lib/spirelet/spire-server localauthority x509 "$@" -socketPath `+layout.AdminSocket+`; }
		authority activate -authorityID "$(authority prepare | sed -n 's/^ *Authority ID: //p')"`)
	awaitExpiry(t, off.Add(time.Minute))

	must(t, node.Start(ctx))
	expectRecovery(t, node)
	if signingCA() == before {
		t.Error("the signing CA did not change")
	}
}

// testOtherSVIDAsServer points a node at a kubelet, which serves TLS with an
// SVID under the pinned root. A handshake that fails carries no proof.
func testOtherSVIDAsServer(t *testing.T, node, other lab.Host) {
	const restart = "; systemctl restart " + layout.AgentUnit + " " + layout.DaemonUnit
	kubelet, since := other.String()+":10250", time.Now()
	sh(t, node, fmt.Sprintf("sed -i s/%s/%s/ %s", lab.SPIREAddress, kubelet, layout.ConfigFile)+restart)
	for _, unit := range []string{layout.AgentUnit, layout.DaemonUnit} {
		awaitComplaint(t, node, unit, since, []string{"unexpected ID", "handshake failed", other.String() + "/" + string(identity.KubeletServing)})
	}
	sh(t, node, fmt.Sprintf("sed -i s/%s/%s/ %s", kubelet, lab.SPIREAddress, layout.ConfigFile)+restart)
	awaitHealthy(t, node, time.Minute)
}

// testSlowAgentStart holds the agent up for longer than the watchdog allows a running one, as a busy machine does.
func testSlowAgentStart(t *testing.T, node lab.Host) {
	const agent = "/usr/local/lib/spirelet/spire-agent"
	sh(t, node, "mv "+agent+" "+agent+".real")
	defer sh(t, node, "mv "+agent+".real "+agent)
	must(t, node.WriteFile(t.Context(), agent, "#!/bin/sh\nsleep 15\nexec "+agent+".real \"$@\"\n", 0o755))
	since := time.Now()
	sh(t, node, "systemctl restart "+layout.AgentUnit)
	pid := mainPID(t, node, layout.AgentUnit)
	awaitRotations(t, node, identity.KubeletClient, since.Add(10*time.Second), 1)
	expectSame(t, "the agent's process", pid, mainPID(t, node, layout.AgentUnit))
}
