//go:build e2e

package tpm

import (
	"bytes"
	"testing"
	"time"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

func init() { endurance = 10_000 }

func TestTheSlowestChipIsWaitedForOnce(t *testing.T) {
	r := newRelay(t, tpmtest.Start(t))
	r.inject(func(code tpm2.TPMCC, command []byte) []byte {
		if bytes.Contains(command, tpm2.Marshal(tpmwire.AKTemplate())) {
			return failure(tpm2.TPMRCType + inPublic) // so both keys are RSA
		}
		if code == tpm2.TPMCCCreatePrimary {
			time.Sleep(15 * time.Second)
		}
		return nil
	})
	p := proverAt(t, r.socket)
	mustAttest(t, p)
	r.take()
	mustAttest(t, p)
	if n := r.take()[tpm2.TPMCCCreatePrimary]; n != 0 {
		t.Errorf("the second attestation asked for %d keys", n)
	}
}
