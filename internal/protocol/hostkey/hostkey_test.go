package hostkey

import (
	"context"
	"crypto/ecdsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/spirelet/spirelet/pkg/attest"
)

// instance is a metadata service. The empty one does not answer.
type instance string

func (instance) Kind() string { return "test" }

func (i instance) Identify(context.Context) (string, json.RawMessage, error) {
	if i == "" {
		return "", nil, errors.New("no answer")
	}
	return string(i), []byte(`"evidence"`), nil
}

func (instance) Prove(context.Context, attest.Binding) (json.RawMessage, error) {
	return []byte(`"proof"`), nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func keyFile(t *testing.T) string { return filepath.Join(t.TempDir(), "state", "key") }

func describe(t *testing.T, i instance, file string) Identity {
	t.Helper()
	id, err := Describe(t.Context(), Prover(i, file))
	if err != nil {
		t.Error(err)
	}
	return id
}

func TestTheDescribedKeySignsTheBinding(t *testing.T) {
	file, binding := keyFile(t), attest.Binding{1}
	prover := Prover(instance("a"), file)
	if _, err := prover.Prove(t.Context(), nil, binding); err == nil {
		t.Error("it proved before it had said who it is")
	}
	var evidence Evidence
	var proof Proof
	data, err := prover.Identify(t.Context())
	must(t, errors.Join(err, json.Unmarshal(data, &evidence)))
	data, err = prover.Prove(t.Context(), nil, binding)
	must(t, errors.Join(err, json.Unmarshal(data, &proof)))
	key, err := x509.ParsePKIXPublicKey(evidence.HostKey)
	must(t, err)
	if public, ok := key.(*ecdsa.PublicKey); !ok || !ecdsa.VerifyASN1(public, binding[:], proof.Signature) {
		t.Error("the signature is not over the binding")
	}
	if string(evidence.Cloud) != `"evidence"` || string(proof.Cloud) != `"proof"` {
		t.Errorf("the cloud's parts are %s and %s", evidence.Cloud, proof.Cloud)
	}
	id := describe(t, "a", file)
	if id.HostKey != sha256.Sum256(evidence.HostKey) || id.ApproveCommand() != "spirelet-server approve test/a --host-key "+id.HostKey.String() {
		t.Errorf("it is described by %s", id.ApproveCommand())
	}
}

func TestOnlyItsOwnerCanReadTheKey(t *testing.T) {
	file := keyFile(t)
	describe(t, "a", file)
	for _, path := range []string{file, filepath.Dir(file)} {
		if info, err := os.Stat(path); err != nil || info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s: %v, %v", path, info, err)
		}
	}
}

func TestCallersThatStartTogetherGetOneKey(t *testing.T) {
	file, ids := keyFile(t), make([]Identity, 8)
	var running sync.WaitGroup
	for i := range ids {
		running.Go(func() { ids[i] = describe(t, "a", file) })
	}
	running.Wait()
	for _, id := range ids {
		if id != describe(t, "a", file) {
			t.Fatalf("got %v", ids)
		}
	}
}

func TestACopyOfTheDiskGetsAKeyOfItsOwn(t *testing.T) {
	file := keyFile(t)
	if describe(t, "a", file).HostKey == describe(t, "b", file).HostKey {
		t.Error("two machines share a key")
	}
}

func TestASilentMetadataServiceCostsNoKey(t *testing.T) {
	file := keyFile(t)
	before := describe(t, "a", file)
	if _, err := Prover(instance(""), file).Identify(t.Context()); err == nil || describe(t, "a", file) != before {
		t.Errorf("got %v, or another key", err)
	}
}

func TestADamagedKeyIsReplacedButALaterReleasesIsNot(t *testing.T) {
	file := keyFile(t)
	describe(t, "a", file)
	for _, damaged := range []string{"", `{"version":1,"machine":"test/a","key":"AA=="}`} {
		must(t, os.WriteFile(file, []byte(damaged), 0o600))
		describe(t, "a", file)
	}
	const newer = `{"version":2}`
	must(t, os.WriteFile(file, []byte(newer), 0o600))
	_, err := Describe(t.Context(), Prover(instance("a"), file))
	if kept, _ := os.ReadFile(file); err == nil || !strings.Contains(err.Error(), "newer") || string(kept) != newer {
		t.Errorf("got %v, and the file holds %s", err, kept)
	}
}

func TestAProverWithNoKeyFileSaysSoAndWritesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	_, err := Prover(instance("a"), "").Identify(t.Context())
	if written, _ := os.ReadDir("."); err == nil || !strings.Contains(err.Error(), "HostKeyFile") || len(written) > 0 {
		t.Errorf("got %v, and the files %v", err, written)
	}
}
