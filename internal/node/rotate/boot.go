package rotate

import (
	"time"

	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/attest"
)

// firstRecheck is how soon a node that was admitted with a warning asks again.
const firstRecheck = 30 * time.Second

// pending keeps a node from looking ready, by the certificates of its last
// boot, before this one was judged. That verdict always comes: a new agent
// offers new keys, and one that cannot attest stays silent.
var pending = status.Problem{
	Code:    status.CodeAttestationPending,
	Message: "this machine has not attested since spirelet started",
	Remedy:  "wait: it takes seconds, or up to two minutes with a slow TPM or a busy server",
}

// recheck paces the checks of a node whose last grant had warnings, so that they
// go away soon after the policy has changed, and cost little while it has not.
type recheck struct {
	delay time.Duration
	next  time.Time
}

// plan sets the next check, after a grant at now.
func (r *recheck) plan(now time.Time, grant attest.Grant) {
	if len(grant.Warnings) == 0 {
		*r = recheck{}
		return
	}
	r.delay = min(max(2*r.delay, firstRecheck), longestTrust)
	r.next = now.Add(r.delay)
}

func (r *recheck) due(now time.Time) bool { return !r.next.IsZero() && !now.Before(r.next) }

// verdicts adds to a report what the server has said of this boot, or has yet to say.
func (l *Loop) verdicts(report *status.Report) *status.Report {
	if !l.judged {
		report.Problems = append(report.Problems, pending)
	}
	for _, warning := range l.granted.Warnings {
		if l.problems[attestation].Code != warning.Code { // or it has become a refusal since
			report.Warnings = append(report.Warnings, status.Problem{Code: warning.Code, Message: warning.Message, Remedy: warning.Hint})
		}
	}
	return report
}
