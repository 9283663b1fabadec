package join

import (
	"context"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/wire"
)

func TestOnlyCertificatesFromThisStartCount(t *testing.T) {
	old := status.Status{Ready: true, Credentials: []status.Credential{{Name: identity.KubeletClient, Rotations: 1}, {Name: identity.KubeletServing}, {Name: "backup"}}}
	if credentialsError(old) == nil {
		t.Error("a certificate from before the restart was accepted")
	}
	old.Credentials[1].Rotations = 1
	must(t, credentialsError(old))
}

func TestARefusalByTheAPIServerEndsTheWaitAtOnce(t *testing.T) {
	for code, once := range map[string]bool{status.CodeAPIRefused: true, status.CodeAgentUnavailable: false} {
		synctest.Test(t, func(t *testing.T) {
			tries := 0
			err := poll(t.Context(), time.Minute, func(context.Context) error {
				tries++
				return credentialsError(status.Status{Problems: []status.Problem{{Code: status.CodeCredentialMissing}, {Code: code}}})
			})
			if !refuses(err, code) || (tries == 1) != once {
				t.Errorf("%s: %d tries, %v", code, tries, err)
			}
		})
	}
}

func TestTheWaitForCertificatesOutlastsTheServerButNotTheMachinesOwnFault(t *testing.T) {
	type phase struct {
		code, message string
		until         time.Duration
	}
	const long = time.Hour
	for name, c := range map[string]struct {
		wait   bool
		phases []phase
		// failsBy is zero if the certificates are to be got.
		failsBy time.Duration
	}{
		"a queue, and an agent that is later still": {false, []phase{{status.CodeAttestationPending, "", 2 * time.Minute}, {status.CodeAgentUnavailable, "", 4 * time.Minute}}, 0},
		"a busy server":            {false, []phase{{status.CodeAttestationFailed, wire.Busy, 4 * time.Minute}}, 0},
		"a server that stays busy": {false, []phase{{status.CodeAttestationFailed, wire.Busy, long}}, 7 * time.Minute},
		"an outage":                {false, []phase{{status.CodeAttestationFailed, "", long}}, 2 * time.Minute},
		"an outage and a late agent, with --wait": {true, []phase{{status.CodeAttestationFailed, "", long}, {status.CodeAgentUnavailable, "", long + 3*time.Minute}}, 0},
		"a revocation, with --wait":               {true, []phase{{wire.CodeRevoked, "", long}}, 7 * time.Minute},
		"a full disk, with --wait":                {true, []phase{{status.CodeWriteFailed, "", long}}, 7 * time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			j, start := &joining{host: host{out: io.Discard}, Options: Options{Wait: c.wait}}, time.Now()
			err := j.awaitCertificates(t.Context(), func(context.Context) status.Status {
				for _, p := range c.phases {
					if time.Since(start) < p.until {
						return status.Status{Problems: []status.Problem{{Code: status.CodeCredentialMissing}, {Code: p.code, Message: p.message}}}
					}
				}
				return status.Status{Ready: true}
			})
			if took := time.Since(start); c.failsBy == 0 && err != nil || c.failsBy != 0 && (!refuses(err, c.phases[0].code) || took > c.failsBy) {
				t.Errorf("%s: got %v after %v", name, err, took)
			}
		})
	}
}

func TestAJoinDoesNotWaitForTheKubeletThatItHasYetToStart(t *testing.T) {
	current := status.Status{Credentials: []status.Credential{{Name: identity.KubeletClient, Rotations: 1}}}
	current.AddProblems(status.NewProblem(status.CodeReset, ""), status.NewProblem(status.CodeKubeletDown, ""), status.NewProblem(status.CodeNodeMissing, ""))
	must(t, credentialsError(current))
	current.AddProblems(status.NewProblem(status.CodeWriteFailed, ""))
	if err := credentialsError(current); !refuses(err, status.CodeWriteFailed) {
		t.Errorf("got %v", err)
	}
}
