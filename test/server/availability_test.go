//go:build e2e

package server

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/testkit/pgtest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// balance sends each connection to the first of the servers that takes it.
func balance(t *testing.T, servers ...*spiretest.Server) serverconn.Server {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go func() {
		for front, err := listener.Accept(); err == nil; front, err = listener.Accept() {
			for _, server := range servers {
				if back, err := net.Dial("tcp", server.Address); err == nil {
					go pipe(front, back)
					go pipe(back, front)
					break
				}
			}
		}
	}()
	return serverconn.Server{Address: listener.Addr().String(), Bundle: servers[0].Discover().Bundle}
}

func TestACheckPassesThoughItsServerIsKilledHalfway(t *testing.T) {
	a, b, db := twoServers(t)
	m := enrolled(t, a, "n1", "10.0.0.1")
	writePolicy(t, b, readPolicy(t, a))
	for _, servers := range [][]*spiretest.Server{{a, b}, {b, a}} {
		balanced, checked := balance(t, servers...), make(chan error, 1)
		release := db.Hold("LOCK attested_node_entries IN EXCLUSIVE MODE")
		go func() {
			_, err := balanced.Check(t.Context(), m.prover, "")
			checked <- err
		}()
		spiretest.Eventually(t, "the check's last write", func() bool { return db.Waiting() > 0 })
		servers[0].Kill()
		release()
		must(t, <-checked)
		servers[0].Start()
	}
}

func TestOneOfTwoInstancesOnTwoServersSucceedsToAName(t *testing.T) {
	db := pgtest.Start(t)
	s := startCloudServer(t, db.InitFlags()...)
	second, c := another(t, s.Server, backUp(t, s.Server)), s.clouds[0]
	old := s.launch(t, c, cloudfake.Machine{Name: "w-1"})
	old.granted()
	c.SetState(old.id, cloud.Stopped)
	one, other := s.launch(t, c, cloudfake.Machine{Name: "w-1"}), s.launch(t, c, cloudfake.Machine{Name: "w-1"})
	c.SetState(old.id, cloud.Gone)

	errs := race(t, db, "SELECT 1 FROM registered_entries WHERE spiffe_id LIKE '%/kubelet-client' FOR UPDATE", one.machine, other.at(second))
	if errs[0] != nil {
		one, other, errs[0], errs[1] = other, one, errs[1], errs[0]
	}
	must(t, errs[0])
	contains(t, fmt.Sprint(errs[1]), "passing to another instance")
	for _, server := range []*spiretest.Server{s.Server, second} {
		other.at(server).refused(wire.CodeNameTaken)
		one.at(server).granted()
	}
	if moves := storedEntry(t, second, old.name, "kubelet-client").GetRevisionNumber() - newRevision; moves != 1 {
		t.Errorf("the name moved %d times", moves)
	}
}

func TestServersWhosePoliciesDifferLoseNothingAndDoNotFight(t *testing.T) {
	a, b, db := twoServers(t)
	fixed, roaming, unknownToB := enrolled(t, a, "fixed", "10.0.0.1"), enrolled(t, a, "roaming", "10.1.0.0/24"), newMachine(t, a)
	writePolicy(t, b, strings.NewReplacer("10.0.0.1", "10.0.0.2", "10.1.0.0", "10.2.0.0", "client: 4d", "client: 1d", "kubeProxy: true", "kubeProxy: false").Replace(readPolicy(t, a)))
	a.Must("enroll", "new", "--ek", unknownToB.ek, "--address", "10.0.0.3")
	roaming.claim("10.1.0.5", "10.2.0.5")
	newcomer := unknownToB.granted()
	// Each write of an entry makes SPIRE issue its certificate anew.
	round := func() string {
		for _, server := range []*spiretest.Server{a, b} {
			if got := fixed.at(server).granted(); fmt.Sprint(got.Addresses, len(got.Roles)) != "[10.0.0.1] 3" {
				t.Fatalf("granted %+v", got.Grant)
			}
			roaming.at(server).granted()
		}
		unknownToB.at(b).refused(wire.CodeNotEnrolled)
		return db.SQL(fmt.Sprintf("SELECT count(*), sum(revision_number - %d) FROM registered_entries WHERE spiffe_id LIKE '%%/node/%%'", newRevision))
	}
	if first, second := round(), round(); first != "9|2" || second != first {
		t.Errorf("entries and writes: %s, then %s", first, second)
	}
	newcomer.at(b).fetch(&x509.CertificateRequest{})

	for _, server := range []*spiretest.Server{a, b} {
		contains(t, metrics(t, server), fmt.Sprintf(`spirelet_server_policy_info{sha256="%x",trust_domain="%s"} 1`, sha256.Sum256([]byte(readPolicy(t, server))), spiretest.TrustDomain))
	}
}

func TestAPolicyFromGitIsAppliedOnEachServer(t *testing.T) {
	a, b, _ := twoServers(t)
	m, first, checkout := newMachine(t, a), readPolicy(t, a), filepath.Join(t.TempDir(), "policy.yaml")
	commit := func(text string) { must(t, os.WriteFile(checkout, []byte(text), 0o600)) }
	rows := a.Must("enroll", "n1", "--ek", m.ek, "--address", "10.0.0.1", "--print")
	text := strings.Replace(first, "nodes: []\n", "nodes:\n"+rows, 1)
	commit(text + rows)
	a.MustFail([]string{"policy", "apply", checkout}, "n1")
	m.refused(wire.CodeNotEnrolled)

	commit(text)
	contains(t, a.Must("policy", "apply", checkout), "3 created, 0 changed, 0 deleted")
	contains(t, b.Must("policy", "apply", checkout), "0 created, 0 changed, 0 deleted")
	m.granted()
	m.at(b).granted()

	commit(strings.Replace(text, m.ek, newMachine(t, a).ek, 1))
	b.MustFail([]string{"policy", "apply", checkout}, "n1 moves", "not confirmed")
	if readPolicy(t, a) != text || readPolicy(t, b) != text {
		t.Error("a server's policy is not the one that was applied")
	}
}

func TestServersWaitOutTheirDatabase(t *testing.T) {
	a, b, db := twoServers(t)
	m := enrolled(t, a, "n1", "10.0.0.1")
	writePolicy(t, b, readPolicy(t, a))
	before, known := m.granted(), []serverconn.Server{a.Discover(), b.Discover()}
	awaitUp := func(value string) {
		for _, server := range []*spiretest.Server{a, b} {
			spiretest.Eventually(t, "the metric to be "+value, func() bool { return strings.Contains(metrics(t, server), "\nspirelet_server_datastore_up "+value) })
		}
	}
	db.Stop()
	awaitUp("0")
	for _, server := range known {
		if _, err := server.Check(t.Context(), m.prover, ""); err == nil || codeOf(err) != "" {
			t.Errorf("got %v, want a fault that is no refusal", err)
		}
	}
	a.MustFail([]string{"backup", filepath.Join(t.TempDir(), "backup")}, "cannot be read")

	db.Start()
	awaitUp("1")
	before.at(b).fetch(&x509.CertificateRequest{})
	_, errA := m.attest()
	_, errB := m.at(b).attest()
	must(t, errors.Join(errA, errB))
	expectNoPassword(t, a)
}
