package attestor

import (
	"testing"

	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

// secureBootOf has a machine show a boot, with the evidence "EK/AK".
func secureBootOf(a *attestor, ek, ak string, pcr7 []byte, boot verify.Boot) verify.SecureBootState {
	boot.Bank, boot.PCRs = policy.Bank, map[int][]byte{7: pcr7}
	c := caller{evidenceHash: ek + "/" + ak, knownLog: a.knownLogs.of(fakeMachine(ek), ek+"/"+ak)}
	secureBoot, _ := a.readSecureBoot(a.policy.Current(), c, verify.Facts{Machine: fakeMachine(ek), Boot: &boot}, true)
	return secureBoot.State
}

func TestTheEventLogOfAnUnenrolledCallerIsNotParsed(t *testing.T) {
	a, _ := testAttestor(t, "node")
	log := tpmtest.Boot(true, 0)
	for ek, want := range map[string]verify.SecureBootState{"node": verify.SecureBootOn, "unenrolled": ""} {
		if got := secureBootOf(a, ek, "ak", log.PCR(7), verify.Boot{EventLog: log.Bytes()}); got != want {
			t.Errorf("%s: Secure Boot is %q", ek, got)
		}
	}
}

func TestAKnownLogCountsOnlyForItsOwnPCRAndEvidence(t *testing.T) {
	on, off := tpmtest.Boot(true, 0), tpmtest.Boot(false, 0)
	for name, test := range map[string]struct {
		ek, ak string
		pcr7   []byte
		same   bool
		want   verify.SecureBootState
	}{
		"the same boot":   {"node", "ak", on.PCR(7), true, verify.SecureBootOn},
		"another boot":    {"node", "ak", off.PCR(7), true, verify.SecureBootUnknown},
		"another AK":      {"node", "other", on.PCR(7), true, verify.SecureBootUnknown},
		"another machine": {"other", "ak", on.PCR(7), true, verify.SecureBootUnknown},
		"a lost log":      {"node", "ak", on.PCR(7), false, verify.SecureBootUnknown},
	} {
		a, _ := testAttestor(t, "node", "other")
		secureBootOf(a, "node", "ak", on.PCR(7), verify.Boot{EventLog: on.Bytes()})
		if got := secureBootOf(a, test.ek, test.ak, test.pcr7, verify.Boot{SameLog: test.same}); got != test.want {
			t.Errorf("%s: Secure Boot is %q", name, got)
		}
	}
}
