package instance

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

const proofInterval = time.Second

// meteredProvider counts the proofs that it is asked about.
type meteredProvider struct {
	cloud.Provider
	asked atomic.Int32
}

func (*meteredProvider) Limits() cloud.Limits {
	return cloud.Limits{Batch: 1, ProofInterval: proofInterval}
}

func (p *meteredProvider) Verify(context.Context, json.RawMessage, json.RawMessage, attest.Binding) (cloud.ID, error) {
	p.asked.Add(1)
	return "instance", nil
}

// metered returns a function that attests with a host key of its own, as anyone can.
func metered(t *testing.T) (*meteredProvider, func(known bool, cloudProof string) error) {
	provider := new(meteredProvider)
	c := NewCloud(provider, cloud.Config{})
	key, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	public, _ := x509.MarshalPKIXPublicKey(key.Public())
	evidence, _ := json.Marshal(hostkey.Evidence{HostKey: public})
	var binding attest.Binding
	signature, _ := ecdsa.SignASN1(rand.Reader, key, binding[:])
	verifier := Verifier{Cloud: func(string, cloud.Config) (*Cloud, error) { return c, nil }}
	return provider, func(known bool, cloudProof string) error {
		_, check, err := verifier.Challenge(verify.Request{Evidence: evidence, Known: known})
		if err != nil {
			t.Error(err)
			return err
		}
		proof, _ := json.Marshal(hostkey.Proof{Signature: signature, Cloud: json.RawMessage(`"` + cloudProof + `"`)})
		_, err = check(t.Context(), proof, binding)
		return err
	}
}

func TestUnknownCallersStayWithinTheQuotaAndDelayNoNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		provider, prove := metered(t)
		for range 3 * proofBurst {
			go func() { _ = prove(false, "") }()
		}
		synctest.Wait()
		began := time.Now()
		if err := prove(true, ""); err != nil || time.Since(began) > 3*proofInterval {
			t.Errorf("a node got %v after %v", err, time.Since(began))
		}
		if asked := provider.asked.Load(); asked > proofBurst+2 {
			t.Errorf("the cloud was asked %d times", asked)
		}
	})
}

func TestALongProofIsRefusedBeforeItWaits(t *testing.T) {
	provider, prove := metered(t)
	if err := prove(false, strings.Repeat("x", maxProof)); err == nil || provider.asked.Load() > 0 {
		t.Errorf("got %v", err)
	}
}

func TestAHostKeyThatIsNotOnItsCurveIsRefused(t *testing.T) {
	key, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	public, _ := x509.MarshalPKIXPublicKey(key.Public())
	public[len(public)-1] ^= 1
	evidence, _ := json.Marshal(hostkey.Evidence{HostKey: public})
	if _, _, err := (Verifier{}).Challenge(verify.Request{Evidence: evidence}); err == nil || !strings.Contains(err.Error(), wire.CodeBadEvidence) {
		t.Errorf("got %v", err)
	}
}
