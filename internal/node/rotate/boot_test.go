package rotate_test

import (
	"errors"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

var otherBoot = attest.Refusal{Code: "boot-profile", Message: "PCR 7 is 65caf8", Hint: "accept it"}

func TestAChangedBootIsNeverReadyOnTheCertificatesOfTheLastOne(t *testing.T) {
	running(t, func(w *world, first byRole) {
		w.set(func() { w.attestErr = hint.Wrap(&otherBoot, "%s", otherBoot.Hint) })
		w.start()
		w.wantProblem(status.CodeAttestationPending)
		w.push(workload.Update{Err: errors.New("connection refused")})
		w.wantProblem(status.CodeAttestationPending)

		w.pass(5 * time.Second)
		if p := w.wantProblem(otherBoot.Code); p.Message != otherBoot.Message || p.Remedy != otherBoot.Hint || len(w.status().Problems) != 1 {
			t.Errorf("got %+v", w.status().Problems)
		}
		w.wantOnDisk(client, first[client])
	})
}

func TestARestartOfTheDaemonAloneNeedsNoServer(t *testing.T) {
	running(t, func(w *world, first byRole) {
		w.start()
		w.offer(first[client], first[serving], first[proxy])
		w.wantReady()
		w.wantChecks(1)
	})
}

func TestAReportOnlyMismatchWarnsUntilItIsAccepted(t *testing.T) {
	running(t, func(w *world, _ byRole) {
		w.set(func() { w.grant.Warnings = []attest.Refusal{otherBoot} })
		w.start()
		second := w.offerAll()
		w.wantReady()
		if p := w.find(w.status().Warnings, otherBoot.Code); p.Message != otherBoot.Message || p.Remedy != otherBoot.Hint {
			t.Errorf("got %+v", p)
		}
		w.wantChecks(2)

		w.start()
		w.offer(second[client], second[serving], second[proxy])
		w.find(w.status().Warnings, otherBoot.Code)
		w.pass(20 * time.Minute)
		w.wantChecks(2 + 5) // after a half, one, two, four and eight minutes

		w.set(func() { w.grant.Warnings = nil })
		w.pass(12 * time.Minute)
		if warnings := w.status().Warnings; len(warnings) > 0 {
			t.Errorf("warnings remain: %+v", warnings)
		}
		w.pass(5 * time.Minute)
		w.wantChecks(2 + 6)
	})
}
