package rotate_test

import (
	"crypto/x509"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

const backup = identity.Role("backup")

// grantBackup makes the policy name backup as this user, or not at all.
func (w *world) grantBackup(user string) {
	w.set(func() {
		w.grant.Roles = slices.Clone(w.grant.Roles[:len(identity.Roles())])
		if user != "" {
			w.grant.Roles = append(w.grant.Roles, attest.Role{Name: string(backup), LifetimeSeconds: int64(lifetime.Seconds()), User: user})
		}
	})
}

func (w *world) offerBackup(user string, groups ...string) *workload.Credential {
	return w.offerNew(backup, func(c *x509.Certificate) { c.Subject = identity.Node{Name: node}.NamedSubject(user, groups) })
}

func (w *world) wantWarning(code, text string) {
	w.t.Helper()
	w.wantReady()
	if got := w.find(w.status().Warnings, code); !strings.Contains(got.Message, text) {
		w.t.Fatalf("the warning is %q, want %q in it", got.Message, text)
	}
}

func (w *world) wantNoBackup() {
	w.t.Helper()
	if got, err := sink.Read(w.root, backup); !errors.Is(err, os.ErrNotExist) {
		w.t.Fatalf("the backup file holds %v, %v", got, err)
	}
}

func withBackup(t *testing.T, test func(w *world, first *workload.Credential)) {
	running(t, func(w *world, _ map[identity.Role]*workload.Credential) {
		w.grantBackup("backup")
		first := w.offerBackup("backup")
		w.wantOnDisk(backup, first)
		test(w, first)
	})
}

func TestANewlyGrantedIdentityIsInstalledAfterACheckBoundToItsKey(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.wantChecks(2)
		if want, _ := attest.KeysHash(first.Leaf().PublicKey); w.checks[1] != want {
			t.Errorf("the check was bound to %q, want %q", w.checks[1], want)
		}
		if s := w.status(); len(s.Warnings) > 0 || s.Credentials[3].Name != backup || s.Credentials[3].Rotations != 1 {
			t.Errorf("status is %+v", s)
		}
	})
}

func TestANamedIdentityIsNotInstalledWithoutAttestation(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.set(func() { w.attestErr = errors.New("no TPM") })
		next := w.offerBackup("backup")
		w.pass(5 * time.Minute)
		w.wantOnDisk(backup, first)
		w.set(func() { w.attestErr = nil })
		w.pass(2 * time.Minute)
		w.wantOnDisk(backup, next)
	})
}

func TestAnIdentityThatIsNotGrantedCostsOneCheckAndIsNotInstalled(t *testing.T) {
	running(t, func(w *world, _ map[identity.Role]*workload.Credential) {
		offer := w.offerBackup("backup")
		w.pass(20 * time.Minute)
		w.offer(offer)
		w.wantChecks(2)
		w.wantNoBackup()

		w.grantBackup("backup")
		w.offerAll()
		w.pass(time.Minute)
		w.wantOnDisk(backup, offer)
	})
}

func TestANamedIdentityWithMoreGroupsThanGrantedIsRefusedAndBacksOff(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.offerBackup("backup", "system:masters")
		w.pass(30 * time.Minute)
		w.wantOnDisk(backup, first)
		w.wantWarning(status.CodeIdentityFailed, "system:masters")
		if len(w.checks) > 12 {
			t.Errorf("%d attestations in half an hour", len(w.checks))
		}
	})
}

func TestANamedIdentityUnderAnUnknownRootIsRefused(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.offer(svidtest.NewCA(w.t).Node(node, backup, lifetime, func(c *x509.Certificate) { c.Subject = first.Leaf().Subject }))
		w.wantOnDisk(backup, first)
		w.wantWarning(status.CodeIdentityFailed, "unknown authority")
	})
}

func TestAChangedSubjectReachesTheNodeWhicheverComesFirst(t *testing.T) {
	withBackup(t, func(w *world, _ *workload.Credential) {
		w.grantBackup("second")
		w.offerAll()
		w.wantWarning(status.CodeIdentityFailed, "should be")
		w.wantOnDisk(backup, w.offerBackup("second"))

		third := w.offerBackup("third")
		w.grantBackup("third")
		w.pass(time.Minute)
		w.wantOnDisk(backup, third)
		if warnings := w.status().Warnings; len(warnings) > 0 {
			t.Errorf("warnings: %+v", warnings)
		}
	})
}

func TestAWithdrawnIdentityIsReportedAndKept(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.grantBackup("")
		w.offerBackup("backup")
		w.wantOnDisk(backup, first)
		w.wantWarning(status.CodeIdentityWithdrawn, "backup")
	})
}

func TestTheFileOfAWithdrawnIdentityCanBeDeleted(t *testing.T) {
	withBackup(t, func(w *world, _ *workload.Credential) {
		w.grantBackup("")
		w.offerBackup("backup")
		path := w.root.Path(layout.CredentialFile(backup))
		w.must(os.Remove(path))
		w.pass(10 * time.Second)
		if _, err := os.Stat(path); err == nil || len(w.status().Warnings) > 0 {
			t.Errorf("the file: %v; the warnings: %+v", err, w.status().Warnings)
		}
	})
}

func TestARefusedNamedCertificateReplacesOnlyAnExpiredOne(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.pass(lifetime / 2)
		w.offerAll()
		w.apiAnswers(kubeapi.ErrRefused)
		next := w.offerBackup("backup")
		w.wantOnDisk(backup, first)
		w.wantWarning(status.CodeIdentityFailed, "refuses")
		w.pass(lifetime/2 + 20*time.Second)
		w.wantOnDisk(backup, next)
	})
}

func TestTheKubeletRotatesWhileTheAPIServerIsSilentAboutANamedIdentity(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.silentAbout = "backup"
		w.offerBackup("backup")
		w.wantOnDisk(client, w.offerNew(client))
		w.wantOnDisk(backup, first)
	})
}

func TestAnExpiredIdentityIsReplacedWithoutAskingTheAPIServer(t *testing.T) {
	withBackup(t, func(w *world, _ *workload.Credential) {
		w.stop()
		w.pass(3 * lifetime)
		w.silentAbout = "backup"
		w.set(func() { w.answer = func(state.State) error { return errors.New("connection refused") } })
		w.start()
		w.wantOnDisk(backup, w.offerBackup("backup"))
	})
}

func TestANamedIdentitySurvivesARestartWithSPIREDown(t *testing.T) {
	withBackup(t, func(w *world, first *workload.Credential) {
		w.start()
		if !w.loop.Installed().Credentials[backup].Leaf().Equal(first.Leaf()) {
			t.Error("the loop does not hold the stored certificate")
		}
		w.must(os.RemoveAll(w.root.Path(layout.IdentityDir)))
		w.pass(10 * time.Second)
		w.wantOnDisk(backup, first)
	})
}

func TestAnUnwritableIdentityLeavesTheNodeReady(t *testing.T) {
	running(t, func(w *world, _ map[identity.Role]*workload.Credential) {
		w.write(layout.IdentityDir, "a file")
		w.grantBackup("backup")
		offer := w.offerBackup("backup")
		w.wantWarning(status.CodeIdentityFailed, "not a directory")
		w.must(os.Remove(w.root.Path(layout.IdentityDir)))
		w.pass(time.Minute)
		w.wantOnDisk(backup, offer)
	})
}

func TestARefusedIdentityDoesNotMakeAnOverdueNodeAttestWithoutPause(t *testing.T) {
	withBackup(t, func(w *world, _ *workload.Credential) {
		w.pass(lifetime * 3 / 4) // the kubelet's certificates are overdue
		w.set(func() {
			w.checks, w.answer = nil, func(state.State) error {
				if len(w.checks) > 100 {
					return nil // or the simulated time would never pass
				}
				return kubeapi.ErrRefused
			}
		})
		w.offerBackup("backup")
		w.pass(5 * time.Minute)
		if len(w.checks) > 12 {
			t.Errorf("%d attestations in five minutes", len(w.checks))
		}
	})
}

// A suspend, or a clock that is stepped, can outlast a short-lived SVID.
func TestAnSVIDThatExpiresDuringItsTrialReplacesNothing(t *testing.T) {
	for _, role := range []identity.Role{identity.KubeletClient, backup} {
		withBackup(t, func(w *world, _ *workload.Credential) {
			working, err := sink.Read(w.root, role)
			w.must(err)
			w.set(func() { w.answer = func(state.State) error { time.Sleep(2 * time.Minute); return nil } })
			w.offerNew(role, func(c *x509.Certificate) { c.Subject, c.NotAfter = working.Leaf().Subject, time.Now().Add(time.Minute) })
			w.pass(3 * time.Minute)
			w.wantOnDisk(role, working)
		})
	}
}
