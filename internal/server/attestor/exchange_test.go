package attestor

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// fakeStore holds the entries of TPM nodes that are only ever created.
type fakeStore struct {
	datastore
	entries []registry.Entry
	revoked []identity.Machine
	// onRead, if set, runs at each read.
	onRead func()
}

func (s *fakeStore) ReadAbout(context.Context, identity.Machine, string, ...identity.Role) (*registry.State, error) {
	if s.onRead != nil {
		s.onRead()
	}
	state := registry.NewState(s.entries...)
	for _, machine := range s.revoked {
		state.Tombstones[machine] = registry.Tombstone{Machine: machine}
	}
	return state, nil
}

func (s *fakeStore) Create(_ context.Context, entries ...registry.Entry) error {
	s.entries = append(s.entries, entries...)
	return nil
}

func (*fakeStore) Update(context.Context, ...registry.Entry) error          { return nil }
func (*fakeStore) UpdateAddresses(context.Context, ...registry.Entry) error { return nil }
func (*fakeStore) Delete(context.Context, ...registry.Entry) error          { return nil }

// attestorWithStore can grant. Its policy enrols the EK "node".
func attestorWithStore(t *testing.T) (*attestor, *journal, *fakeStore) {
	a, log := testAttestor(t, "node")
	public, private, _ := ed25519.GenerateKey(nil)
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	if err == nil {
		err = os.WriteFile(a.root.Path("/ca.crt"), certset.Set{{Raw: der}}.PEM(), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	store := new(fakeStore)
	a.datastore, a.domain = store, spiffeid.RequireTrustDomainFromString("ours")
	return a, log, store
}

func TestANodeIsJudgedByThePolicyAndRecordsThatHoldAfterItsWait(t *testing.T) {
	// Each makes the node wait at one point, and returns what ends the wait.
	waits := map[string]func(*testing.T, *attestor) func(){
		"in the queue before its challenge": func(t *testing.T, a *attestor) func() {
			attested(a, "node", "ak")
			return fillProofSlots(t, a)
		},
		"in the queue after its proof": fillProofSlots,
		"for the datastore's repair": func(_ *testing.T, a *attestor) func() {
			a.repaired = make(chan struct{})
			return func() { close(a.repaired) }
		},
	}
	changes := map[string]struct {
		apply       func(*testing.T, *attestor, *fakeStore)
		node, error string
	}{
		"nothing changes": {func(*testing.T, *attestor, *fakeStore) {}, "node", ""},
		"it is removed":   {func(t *testing.T, a *attestor, _ *fakeStore) { writePolicy(t, a.root, "", "other") }, "", wire.CodeNotEnrolled},
		"it is revoked":   {func(_ *testing.T, _ *attestor, s *fakeStore) { s.revoked = append(s.revoked, fakeMachine("node")) }, "", wire.CodeRevoked},
		"EK certificates become required": {func(t *testing.T, a *attestor, _ *fakeStore) {
			writePolicy(t, a.root, "ekCertificates: {trustedCAs: "+a.root.Path("/ca.crt")+"}", "node")
		}, "", string(errNotAsked)},
	}
	for where, wait := range waits {
		for what, change := range changes {
			t.Run(where+"/"+what, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					a, _, store := attestorWithStore(t)
					release := wait(t, a)
					node := call(t.Context(), a, hello("node/ak"), proof("good"), "{}")
					time.Sleep(20 * time.Second)
					if node.ended() {
						t.Fatal("it did not wait")
					}
					change.apply(t, a, store)
					release()
					err := <-node.result
					if (err == nil) != (change.error == "") || err != nil && !strings.Contains(err.Error(), change.error) {
						t.Errorf("got %v, want %q", err, change.error)
					}
					if got := registry.NewState(store.entries...).Names(); strings.Join(got, ",") != change.node {
						t.Errorf("%v have entries, want %q", got, change.node)
					}
				})
			})
		}
	}
}

func TestOnePolicyMakesAllOfANodesEntries(t *testing.T) {
	a, log, store := attestorWithStore(t)
	want := a.policy.Current().Lifetimes
	store.onRead = func() { writePolicy(t, a.root, "lifetimes: {client: 1h, serving: 1h}", "node") }
	if err := <-call(t.Context(), a, hello("node/ak"), proof("good"), "{}").result; err != nil || log.only(t)["result"] != granted || len(store.entries) < 2 {
		t.Fatalf("got %v and the entries %v", err, store.entries)
	}
	for _, entry := range store.entries {
		if entry.Lifetime != want.Client && entry.Lifetime != want.Serving {
			t.Errorf("%s has the lifetime %v of a later policy", entry.Role, entry.Lifetime)
		}
	}
}
