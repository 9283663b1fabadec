//go:build lab

package server

import (
	"crypto/x509"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/careport"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/pgtest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	revocationsPath = "/apis/spirelet.github.io/v1/machinerevocations"
	machinesPath    = "/apis/spirelet.github.io/v1/attestedmachines"
	factLabel       = `node-restriction\.kubernetes\.io/spirelet-`
	// onCall is bound only to the on-call role.
	onCall = kubetest.User
)

func revocationOf(name, by string) string {
	return fmt.Sprintf(`{"apiVersion": "spirelet.github.io/v1", "kind": "MachineRevocation", "metadata": {"name": %q}, "spec": {"reason": "test", "requestedBy": %q}}`, name, by)
}

// awaitPlacement waits for a Node's evidence, Secure Boot, boot profile, rack and team, and then the keys of its taints.
func (b *bare) awaitPlacement(name, want string) {
	b.t.Helper()
	labels := ""
	for _, key := range []string{factLabel + "evidence", factLabel + "secure-boot", factLabel + "boot-profile", "rack", "team"} {
		labels += "{.metadata.labels." + key + "},"
	}
	b.awaitKubectl("get node "+name+" -o jsonpath="+labels+"{.spec.taints[*].key}", want)
}

func (b *bare) awaitOutcome(name, want string) {
	b.t.Helper()
	b.awaitKubectl("get machinerevocation "+name+` -o jsonpath={.status.conditions[?(@.type=="Complete")].reason}`, want)
}

// The steps share two servers on one PostgreSQL, their syncs and one API server.
func TestOnCallRunsTheFleetFromKubectl(t *testing.T) {
	first := spiretest.Start(t, pgtest.Start(t).InitFlags()...)
	b := startDenying(t, first)
	b.pointAt(first)
	first.Must("policy", "accept-boot", "rack", "7="+pcr7(firstBoot))
	n1, n2 := newBootingMachine(t, first, "n1", "10.0.0.1"), newBootingMachine(t, first, "n2", "10.0.0.2")
	first.Must(words("enroll n1 --replace --yes --boot-profile rack --label rack=1 --taint gpu:NoSchedule")...)
	first.Must(words("enroll n2 --replace --yes --boot-profile rack")...)
	for i, name := range []string{"cp1", "r1", "r2", "r3", "r4", "r5", "r6"} {
		first.Must("enroll", name, "--ek", madeUpEK(i), "--address", fmt.Sprint("10.0.1.", i+1))
	}
	second := another(t, first, backUp(t, first))
	first.Must(words("cluster apply --kube-proxy=false")...)
	b.Kubectl("", "create clusterrolebinding on-call --clusterrole=spirelet-on-call --user="+onCall)
	b.Kubectl(nodeNamed("cp1")+nodeNamed("n1")+nodeNamed("n2")+nodeNamed("r1")+podOn("n2"), "create -f -")
	b.Kubectl("", "label node cp1 "+layout.ControlPlaneLabel+"=")
	b.Kubectl("", "label node n1 team=db")
	b.Kubectl("", "taint nodes --all node.kubernetes.io/not-ready-")
	leader := startSync(t, first)
	leader.awaitMetric("leader", "", 1)
	standby := startSync(t, second)
	standby.awaitLog("standing by", 1)

	step := func(name string, test func()) { t.Log(name); test() }
	asOnCall := func(stdin, line string) string {
		output, _ := b.TryKubectl(stdin, words("--token "+onCall+" "+line)...)
		return output
	}
	fromLaptop := func(line string) string {
		output, err := b.laptop(onCall, words(line)...)
		if err != nil {
			t.Fatalf("%s: %v\n%s", line, err, output)
		}
		return output
	}
	// The machines attest at the server whose sync does not lead.
	n1.machine, n2.machine = n1.at(second), n2.at(second)
	n1.request.MachineGroup, n2.request.MachineGroup = true, true
	n1.boot(firstBoot)
	n2.boot(firstBoot)
	own, stolen := n1.granted().fetch(&x509.CertificateRequest{})[identity.KubeletClient], n2.granted().fetch(&x509.CertificateRequest{})[identity.KubeletClient]

	step("every enrolled machine shows, and only an attested one's Node gets labels", func() {
		b.reportAs("n1", "True", careport.Report{Release: "v9", Expires: time.Now().Add(90 * time.Hour)})
		b.awaitPlacement("n1", "tpm,true,rack,1,db,gpu")
		b.awaitPlacement("r1", ",,,,,")
		b.awaitMachine("n1", "version", "v9")
		b.awaitMachine("n1", "state", "attested")
		table := strings.Join(words(asOnCall("", "get attestedmachines")), " ")
		contains(t, table, "Ready passed over 2d23h v9", "r6 unattested", fleetapi.ViewRow+" synced")
		if output := fromLaptop("nodes"); strings.Contains(output, "stale") || !strings.Contains(strings.Join(words(output), " "), "n1 attested Ready 10.0.0.1 rack over 2d23h v9") {
			t.Errorf("nodes prints:\n%s", output)
		}
	})
	step("an expired node is not attested, on the server, on a laptop or in the metrics", func() {
		b.reportAs("n2", "Unknown", careport.Report{Expires: time.Now().Add(-time.Minute)})
		b.awaitMachine("n2", "state", "expired")
		if node := awaitState(t, first, "n2", fleet.Expired); node.Readiness != "Unreachable" {
			t.Errorf("got %+v", node)
		}
		contains(t, fromLaptop("nodes --unattested"), "n2: the kubelet's certificate has expired")
		leader.awaitMetric("certificates", `status="expired"`, 1)
		b.reportAs("n2", "True", careport.Report{})
	})
	step("no node writes either resource or a trusted label, and on-call writes only a revocation in its own name", func() {
		contains(t, b.as(own, revocationsPath, revocationOf("n2", "system:node:n1")), "403 Forbidden")
		contains(t, asOnCall(revocationOf("n2", "someone-else"), "create -f -"), "must be your own user name, "+onCall)
		for _, line := range []string{"delete attestedmachine n1", "label node n1 a=b", "-n kube-system delete configmap " + denylist.ConfigMap, "delete validatingadmissionpolicy spirelet-revoked"} {
			contains(t, asOnCall("", line), "Forbidden")
		}
		for _, line := range []string{"enroll x --ek " + madeUpEK(9) + " --address 10.0.9.1", "readmit n1 --yes", "sync confirm --yes"} {
			if output, err := b.laptop(onCall, words(line)...); err == nil {
				t.Errorf("%s worked: %s", line, output)
			}
		}
		b.Kubectl("", "create clusterrole generous --verb=* --resource=attestedmachines,machinerevocations")
		b.Kubectl("", "create clusterrolebinding generous --clusterrole=generous --group=system:authenticated")
		const machine = `{"apiVersion": "spirelet.github.io/v1", "kind": "AttestedMachine", "metadata": {"name": "x"}}`
		b.await(own, revocationsPath, revocationOf("n2", "system:node:n1"), "no node may write")
		contains(t, b.as(own, machinesPath, machine), "no node may write")
		contains(t, asOnCall(machine, "create -f -"), "only spirelet's sync")
		b.Kubectl("", "delete clusterrolebinding generous")
		output, _ := b.TryKubectl("", words("--as system:node:n1 --as-group system:nodes --as-group "+identity.NodesGroup+" label --overwrite node n1 "+strings.ReplaceAll(factLabel, `\`, "")+"boot-profile=mine")...)
		contains(t, output, "is not allowed to modify labels")
	})
	step("a node that fails its profile is tainted, on-call finds the cause, and a second one is held", func() {
		n1.boot(dbxUpdated)
		refusal := n1.refused(wire.CodeBootProfile)
		began := time.Now()
		b.awaitKubectl("get node n1 -o jsonpath={.spec.taints[1].key}", "spirelet/boot-profile")
		t.Logf("after %v", time.Since(began))
		b.awaitPlacement("n1", ",,,1,db,gpu spirelet/boot-profile")
		b.awaitMachine("n1", "state", "refused")
		contains(t, asOnCall("", "get attestedmachines -o wide --field-selector status.state=refused"), wire.CodeBootProfile, "PCR 7 is "+pcr7(dbxUpdated), refusal.Hint)
		contains(t, fromLaptop("nodes"), refusal.Hint)
		leader.awaitMetric("machine_refused", `code="boot-profile",node="n1"`, 1)

		n2.boot(dbxUpdated)
		n2.refused(wire.CodeBootProfile)
		leader.awaitMetric("held_nodes", `cause="boot-profile"`, 1)
		b.awaitPlacement("n2", "tpm,true,rack,,,")
		contains(t, second.Must(words("sync confirm --yes")...), "add the taint spirelet/boot-profile", "changed n2")
		b.awaitPlacement("n2", ",,,,,spirelet/boot-profile")
		for _, m := range []bootingMachine{n1, n2} {
			m.boot(firstBoot)
			m.granted()
		}
		b.awaitPlacement("n1", "tpm,true,rack,1,db,gpu")
		b.awaitPlacement("n2", "tpm,true,rack,,,")
	})
	step("while the policies differ, no label goes", func() {
		next := strings.Replace(readPolicy(t, first), "rack: \"1\"", "rack: \"2\"", 1)
		writePolicy(t, first, next)
		leader.awaitMetric("held_nodes", `cause="policy"`, 1)
		b.awaitPlacement("n1", "tpm,true,rack,1,db,gpu")
		writePolicy(t, second, next)
		b.awaitPlacement("n1", "tpm,true,rack,2,db,gpu")
	})
	step("the leader is killed, and the other carries out a revocation through a restart of the API server", func() {
		leader.end(syscall.SIGKILL)
		standby.awaitMetric("leader", "", 1)
		leader, standby = standby, leader
		standby.start()
		b.reportAs("cp1", "True", careport.Report{ControlPlane: &careport.ControlPlane{Addresses: []string{"127.0.0.1"}}})
		said := make(chan string, 1)
		go func() {
			output, err := b.laptop(onCall, words("revoke n2 --yes --reason stolen")...)
			said <- fmt.Sprint(output, err)
		}()
		b.awaitKubectl(`get machinerevocation n2 -o jsonpath={.status.conditions[?(@.type=="NodeDeleted")].status}`, "True")
		contains(t, b.as(stolen, "/version", ""), "500")
		n2.refused(wire.CodeRevoked)

		leader.awaitLog("waiting for the API servers to restart", 1)
		b.Stop()
		leader.awaitMetric("leader", "", 0)
		n1.request.Purpose = attest.Rotation
		n1.granted()
		n1.request.Purpose = attest.Agent
		n1.granted()
		output, err := second.Command("nodes").CombinedOutput()
		must(t, err)
		contains(t, string(output), "the view in kubectl may be stale", "n1")
		b.Restart()

		b.awaitList(first, "with n2", func(list denylist.List) bool {
			b.reportAs("cp1", "True", careport.Report{ControlPlane: &careport.ControlPlane{Addresses: []string{"127.0.0.1"}, Closed: list.CloseFrom}})
			return list.CloseFrom > 0
		})
		contains(t, <-said, "as "+onCall, "its pods had the Secret default/s", "now rotate", "\n<nil>")
		var r fleetapi.MachineRevocation
		must(t, json.Unmarshal([]byte(asOnCall("", "get -o json machinerevocation n2")), &r))
		if len(r.Status.Conditions) != 7 || fmt.Sprint(r.Status.Secrets) != "[default/s]" {
			t.Errorf("got %+v", r.Status)
		}
		lines, err := os.ReadFile(second.Root.Path(audit.File))
		must(t, err)
		contains(t, string(lines), `"action":"revoked","node":"n2"`, `"by":"`+onCall+` (MachineRevocation `+string(r.Metadata.UID)+`)","reason":"stolen"`)
		b.awaitMachine("n2", "state", "revoked")
		contains(t, asOnCall("", "delete machinerevocation n2"), "deleted")
		n2.refused(wire.CodeRevoked)
	})
	if standby.metric("leader", "") == 1 {
		leader, standby = standby, leader
	}
	step("a control-plane host, and a name that is no machine's, are rejected", func() {
		asOnCall(revocationOf("cp1", onCall)+revocationOf("nobody", onCall), "create -f -")
		b.awaitOutcome("cp1", fleetapi.Rejected)
		b.awaitOutcome("nobody", fleetapi.Rejected)
		if len(state(t, first).Tombstones) != 1 {
			t.Error("one was revoked")
		}
	})
	step("the sixth revocation in an hour waits for the server, and a readmitted machine stays so", func() {
		for i := 1; i <= 5; i++ {
			asOnCall(revocationOf(fmt.Sprint("r", i), onCall), "create -f -")
		}
		b.awaitOutcome("r5", fleetapi.AwaitingConfirmation)
		output, _ := b.laptop(onCall, words("revoke r5 --yes")...)
		contains(t, output, "r5 is not revoked", "sync confirm r5")
		spiretest.Eventually(t, "the other four", func() bool { return len(state(t, first).Tombstones) == 5 })
		first.Must(words("readmit r1 --yes --kubeconfig " + b.AdminFile)...)
		first.Must(words("sync confirm r5 --yes")...)
		spiretest.Eventually(t, "r5 to be revoked", func() bool {
			return state(t, first).Revoked(identity.ParseMachine(b.attestedMachine("r5").Status.Machine))
		})
		b.awaitList(first, "with r5", func(list denylist.List) bool {
			b.reportAs("cp1", "True", careport.Report{ControlPlane: &careport.ControlPlane{Addresses: []string{"127.0.0.1"}, Closed: list.CloseFrom}})
			return strings.Count(asOnCall("", "get machinerevocations"), "Running") == 0
		})
		b.awaitOutcome("r5", fleetapi.Revoked)
		b.awaitOutcome("r1", fleetapi.Readmitted)
		if state(t, first).Revoked(identity.ParseMachine(b.attestedMachine("r1").Status.Machine)) {
			t.Error("r1 was revoked again")
		}
		first.Must(words("readmit r5 --yes --kubeconfig " + b.AdminFile)...)
		b.awaitOutcome("r5", fleetapi.Readmitted)
		b.awaitOutcome("r2", fleetapi.Revoked)
	})
	step("with no sync the view says that it is stale, and a revocation from then does not hit the name's next machine", func() {
		standby.end(syscall.SIGTERM)
		leader.end(syscall.SIGTERM)
		b.awaitMachine(fleetapi.ViewRow, "state", fleetapi.ViewStale)
		contains(t, fromLaptop("nodes"), "this view is stale")
		n1.granted()
		asOnCall(revocationOf("n1", onCall), "create -f -")
		first.Must("enroll", "n1", "--replace", "--yes", "--ek", madeUpEK(8))
		leader.start()
		b.awaitOutcome("n1", fleetapi.Rejected)
		b.awaitPlacement("n1", ",,,,db,gpu")
		b.awaitMachine("n1", "machine", "tpm/"+madeUpEK(8))
		writePolicy(t, second, readPolicy(t, first)) // either server may lead, and the hash is its policy's
		b.awaitMachine("n1", "ekHash", "sha256:"+madeUpEK(8))
		b.awaitMachine(fleetapi.ViewRow, "state", fleetapi.ViewSynced)
	})
	step("a sync whose SPIRE is killed hands over", func() {
		leader.server.Kill()
		b.awaitMachine(fleetapi.ViewRow, "state", fleetapi.ViewStale)
		b.awaitKubectl("-n kube-system get lease spirelet-sync -o jsonpath={.spec.holderIdentity}", "")
		standby.start() // only now, or the view could be synced again between two looks at it
		standby.awaitMetric("leader", "", 1)
		b.awaitMachine(fleetapi.ViewRow, "state", fleetapi.ViewSynced)
	})
}
