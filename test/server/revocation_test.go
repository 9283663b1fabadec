//go:build lab

package server

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

const (
	restartLock = "-n kube-system configmap/" + layout.RestartLock
	lockHolder  = "get -o jsonpath={.data.holder} " + restartLock
)

func (b *bare) giveLockTo(node string) {
	b.Kubectl("", `patch --patch {"data":{"holder":"`+node+`"}} `+restartLock)
}

// awaitPolicies returns once the API server acts on every admission policy that was written before.
func (b *bare) awaitPolicies() {
	b.t.Helper()
	name := "after-" + strings.TrimSpace(b.Kubectl("", `create configmap -o jsonpath={.metadata.uid} --dry-run=server x`))
	b.Kubectl(fmt.Sprintf(`{"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy", "metadata": {"name": %[1]q}, "spec": {
		"matchConstraints": {"resourceRules": [{"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["nodes"]}]},
		"validations": [{"expression": "object.metadata.name != '%[1]s'"}]}}
		{"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": %[1]q},
		"spec": {"policyName": %[1]q, "validationActions": ["Deny"]}}`, name), "create -f -")
	spiretest.Eventually(b.t, "the admission policies to be read", func() bool {
		_, err := b.TryKubectl(nodeNamed(name), words("create --dry-run=server -f -")...)
		return err != nil
	})
}

// released runs a command of the last release on this server's files and cluster.
func released(t *testing.T, server *spiretest.Server, line string) string {
	t.Helper()
	old := *server.Host
	old.Binary = spiretest.ReleasedBinary(t)
	stdout, err := old.Run(words(line)...)
	must(t, err)
	return stdout
}

func TestNoPrintPutsARevokedNodeBack(t *testing.T) {
	server := spiretest.Start(t)
	b := startBare(t, server)
	const print = "cluster apply --print --kube-proxy=false"
	releases, ours := released(t, server, print), server.Must(words(print)...)
	const apply = "apply -f -"
	b.Kubectl(ours, apply)
	b.Kubectl("", "create clusterrolebinding revoker --clusterrole=spirelet-revoke --user="+kubetest.User)
	enrolled(t, server, "n1", "10.0.0.1")
	b.Kubectl(controlPlaneNode, "create -f -")
	b.giveLockTo("cp1")
	server.MustFail([]string{"revoke", "n1", "--yes", "--kubeconfig", server.Root.Path("revoker")}, "denies every write")
	server.Must("enforce", "--force", "--except", "old")

	const force = "apply --server-side --force-conflicts -f -"
	const prune = apply + " --prune --all --prune-allowlist=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" +
		" --prune-allowlist=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicyBinding"
	for _, c := range []struct{ what, text, how string }{
		{"this print", ours, apply},
		{"this print", ours, force},
		{"the release's print", releases, force},
		{"the release's print", releases, apply},
		{"this print in place of the release's", ours, prune},
	} {
		b.Kubectl(c.text, c.how)
		b.awaitPolicies()
		if got := b.as(b.kubeadmCertificate("n1"), events, event); !strings.Contains(got, "spirelet has revoked this node") {
			t.Errorf("after kubectl %s of %s, the revoked node gets %.40s", c.how, c.what, got)
		}
		if holder := b.Kubectl("", lockHolder); holder != "cp1" {
			t.Errorf("after kubectl %s of %s, %q holds the restart lock", c.how, c.what, holder)
		}
		contains(t, b.Kubectl("", "get validatingadmissionpolicy spirelet-enforce -o yaml"), "system:node:old")
	}
	if again := server.Must(words(print + " --kubeconfig /absent")...); again != ours {
		t.Errorf("the print has changed to:\n%s", again)
	}
	server.Must(words("readmit n1 --name-only --yes")...)
	b.await(b.kubeadmCertificate("n1"), "/api/v1/nodes", nodeNamed("n1"), created)
}

const podsWithSecrets = `
{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"nodeName": "n1", "serviceAccountName": "web",
	"imagePullSecrets": [{"name": "pull"}],
	"initContainers": [{"name": "i", "image": "i", "envFrom": [{"secretRef": {"name": "env-from"}}, {"configMapRef": {"name": "no-secret"}}]}],
	"containers": [{"name": "c", "image": "i", "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "env", "key": "k"}}}]}],
	"volumes": [{"name": "a", "secret": {"secretName": "s"}}, {"name": "b", "projected": {"sources": [{"secret": {"name": "projected"}}]}},
		{"name": "c", "csi": {"driver": "d", "nodePublishSecretRef": {"name": "inline"}}},
		{"name": "d", "iscsi": {"targetPortal": "p", "iqn": "iqn.2001-04.test.example:a", "lun": 0, "secretRef": {"name": "chap"}}},
		{"name": "e", "persistentVolumeClaim": {"claimName": "data"}}, {"name": "f", "persistentVolumeClaim": {"claimName": "absent"}}]}}
{"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": {"volumeName": "disk",
	"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}}
{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1"},
	"csi": {"driver": "d", "volumeHandle": "h", "nodeStageSecretRef": {"namespace": "storage", "name": "stage"},
		"controllerPublishSecretRef": {"namespace": "storage", "name": "only-the-controllers"}}}}
{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "b", "namespace": "kube-system"}, "spec": {"nodeName": "n1", "serviceAccountName": "cni",
	"containers": [{"name": "c", "image": "i"}], "volumes": [{"name": "a", "secret": {"secretName": "s"}}]}}
{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "elsewhere"}, "spec": {"nodeName": "n2", "serviceAccountName": "other",
	"containers": [{"name": "c", "image": "i"}], "volumes": [{"name": "a", "secret": {"secretName": "other"}}]}}`

func TestRevokeSaysWhatToRotateAndWhenAndFreesTheRestartLock(t *testing.T) {
	server := spiretest.Start(t)
	b := startGuarded(t, server)
	b.Kubectl("", "create clusterrolebinding revoker --clusterrole=spirelet-revoke --user="+kubetest.User)
	client := enrolled(t, server, "n1", "10.0.0.1").granted().fetch(&x509.CertificateRequest{})[identity.KubeletClient]
	b.Kubectl("", "create secret generic s")
	b.Kubectl(nodeNamed("n1")+podsWithSecrets, "create -f -")
	b.await(client, "/api/v1/namespaces/default/secrets/s", "", "200 OK")
	b.giveLockTo("n1")

	output := server.Must("revoke", "n1", "--yes", "--kubeconfig", server.Root.Path("revoker"))
	var listed []string
	for line := range strings.Lines(output) {
		if item, ok := strings.CutPrefix(strings.TrimSpace(line), "its pods had the "); ok {
			listed = append(listed, item)
		}
	}
	if want := []string{
		"Secret default/chap", "Secret default/env", "Secret default/env-from", "Secret default/inline", "Secret default/projected", "Secret default/pull",
		"Secret default/s", "Secret kube-system/s", "Secret storage/stage", "service account default/web", "service account kube-system/cni",
	}; !slices.Equal(listed, want) {
		t.Errorf("revoke listed %q, want %q", listed, want)
	}
	if holder := b.Kubectl("", lockHolder); holder != "" {
		t.Errorf("%q holds the restart lock", holder)
	}
	wantOrder(t, output, "denies its certificates, reads too", "its pods had", "the API server of cp1", "now safe to rotate")
	b.wantRefused(client)
}

// restore starts a host from a backup, with the cluster's kubeconfig for commands.
func (b *bare) restore(like *spiretest.Server, backup string) *spiretest.Server {
	server := another(b.t, like, backup)
	must(b.t, os.WriteFile(server.Root.Path("kubeconfig"), b.Kubeconfig(kubetest.Admin), 0o600))
	return server
}

func TestAServerRestoredFromAnOlderBackupKeepsOutWhatTheClusterDenies(t *testing.T) {
	server := spiretest.Start(t)
	b := startGuarded(t, server)
	machines, certificates := map[string]*machine{}, map[string]tls.Certificate{}
	for i, name := range []string{"before", "after", "by-release", "bystander"} {
		machines[name] = enrolled(t, server, name, fmt.Sprint("10.0.0.", i+1))
	}
	for name, m := range machines {
		certificates[name] = m.granted().certificates()[identity.KubeletClient]
	}
	server.Must(words("revoke before --yes")...)
	backup := backUp(t, server)
	server.Must(words("readmit before --yes")...)
	late := enrolled(t, server, "late", "10.0.0.9")
	server.Must(words("revoke after late --yes")...)
	released(t, server, "revoke by-release --yes")
	// As if this server's clock had been ahead.
	last := denyList(t, server).Serial + 1e9
	must(t, server.Registry.AddListVersion(t.Context(), registry.ListVersion{Serial: last}))
	server.Must(words("cluster apply --kube-proxy=false")...)
	server.Kill()

	t.Log("the first attestations are refused, and the cluster lets no one in")
	restored := b.restore(server, backup)
	for _, m := range []*machine{machines["after"], machines["by-release"], late, machines["before"]} {
		m.at(restored).refused(wire.CodeRevoked)
	}
	machines["bystander"].at(restored).granted()
	if stored := state(t, restored); len(stored.Named("after")) > 0 {
		t.Errorf("SPIRE has the entries %v", stored.Names())
	}
	if serial := b.follow(restored).Serial; serial <= last {
		t.Errorf("the serial went from %d to %d", last, serial)
	}
	b.wantRefused(certificates["after"], certificates["by-release"], certificates["before"])
	b.wantAccepted(certificates["bystander"])
	t.Log("readmit works for what SPIRE alone knows")
	restored.Must(words("readmit before --yes")...)
	machines["before"].at(restored).granted()
	restored.Kill()

	t.Log("with no answer from the cluster, nodes attest, and no grant has a list that lacks the cluster's revocations")
	b.Kubectl("", "delete clusterrolebinding spirelet-read-revoked")
	restored = b.restore(server, backup)
	machines["bystander"].request.DenyList = true
	if list := machines["bystander"].at(restored).granted().DenyList; list != "" {
		t.Error("the grant has a list")
	}
	agent := machines["after"].at(restored).granted()

	t.Log("readmit works for what the cluster alone knows")
	restored.Must("readmit", late.ek, "--yes")
	restored.Must(words("readmit by-release --yes")...)
	restored.MustFail(words("readmit bystander --yes"), "is not revoked")
	if !agent.evicted() {
		t.Error("the revoked machine keeps its agent")
	}
	b.follow(restored)
	late.at(restored).refused(wire.CodeNotEnrolled)
	machines["after"].at(restored).refused(wire.CodeRevoked)
	b.wantAccepted(machines["by-release"].at(restored).granted().certificates()[identity.KubeletClient])
	b.wantRefused(certificates["by-release"], certificates["after"])
}

func TestARevocationWithSPIREDownIsTakenOverWhenItStarts(t *testing.T) {
	server := spiretest.Start(t)
	b := startGuarded(t, server)
	m := enrolled(t, server, "n1", "10.0.0.1")
	client := m.granted().certificates()[identity.KubeletClient]
	server.Stop()
	server.MustFail(words("revoke n1 --yes"), "left: the machine may still attest", "denies every write", "left: its certificates can still read")
	contains(t, b.as(client, events, event), "spirelet has revoked this node")
	server.Start()
	m.refused(wire.CodeRevoked)
	b.follow(server)
	b.wantRefused(client)
}

func TestRevokingAnEarlierMachineSparesItsSuccessorIfSPIREStopsMeanwhile(t *testing.T) {
	server := spiretest.Start(t)
	g := startGuarded(t, server)
	earlier, successor := enrolled(t, server, "n1", "10.0.0.1"), newMachine(t, server)
	earlier.granted()
	server.Must("enroll", "n1", "--replace", "--ek", successor.ek)
	client := successor.granted().certificates()[identity.KubeletClient]
	g.Kubectl(nodeNamed("n1")+podOn("n1"), "create -f -")

	f, err := fleet.Open(server.Registry.Root(), nil, g.AdminFile, fleet.Console{Report: t.Logf, Warn: t.Logf, Confirm: func(question string) error {
		contains(t, question, "the earlier n1")
		server.Stop()
		return nil
	}})
	must(t, err)
	defer f.Close()
	if err := f.Revoke(t.Context(), []string{earlier.ek}, fleet.Revocation{}); !errors.Is(err, registry.ErrDown) {
		t.Fatalf("revoke without SPIRE returned %v", err)
	}
	if left := g.Kubectl("", "get nodes,pods,machinerevocations -o name"); left != "node/cp1\nnode/n1\npod/on-n1\n" {
		t.Errorf("the cluster has:\n%s", left)
	}
	contains(t, g.as(client, events, event), created)
	server.Start()
	successor.granted()
}
