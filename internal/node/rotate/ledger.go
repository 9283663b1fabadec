package rotate

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

// subject is what a problem is about: one of these, or a role. Each has one
// problem at a time, and problems are listed in this alphabetical order.
type subject string

const (
	agent       subject = "agent"
	apiServerCA subject = "API server CA"
	attestation subject = "attestation"
	cluster     subject = "cluster"
	fileMode    subject = "file mode"
	files       subject = "files"
)

// remedies serve for errors that bring no hint of their own.
var remedies = map[string]string{
	status.CodeAttestationFailed:  "run `spirelet doctor`; the check is retried by itself",
	status.CodeNameChanged:        "give the machine its old name in the policy, or run `spirelet leave` and join again",
	status.CodeInvalidSVID:        "check this machine's clock, and see `journalctl -u " + layout.AgentUnit + "`",
	status.CodeAPIRefused:         "check that the API server's client CA file is " + layout.APIServerCAFile,
	status.CodeAPIUnreachable:     "the old certificate stays until the API server answers or it expires",
	status.CodeWriteFailed:        "free some space or make the disk writable; the write is retried by itself",
	status.CodeAgentUnavailable:   "see `journalctl -u " + layout.AgentUnit + "`",
	status.CodeIdentityFailed:     "see `journalctl -u " + layout.DaemonUnit + "`; it is tried again by itself",
	status.CodeIdentityWithdrawn:  "grant it again in the policy, or take its outputs out of " + layout.ConfigFile + " and delete its file in " + layout.IdentityDir,
	status.CodeClusterUnconfirmed: "check the cluster section of the policy; the node keeps the old values until the new ones work",
}

// ledger is what the loop has done, and what is wrong.
type ledger struct {
	log                *slog.Logger
	problems, warnings map[subject]status.Problem
	streamError        error
	attestations       int
	lastAttestation    time.Time
	lastKeys           string
	rotations          map[identity.Role]int
}

func newLedger(log *slog.Logger) ledger {
	return ledger{
		log:       log,
		problems:  map[subject]status.Problem{},
		warnings:  map[subject]status.Problem{},
		rotations: map[identity.Role]int{},
	}
}

// note records err as the subject's problem. A nil err clears it.
func (l *ledger) note(about subject, code string, err error) { l.record(l.problems, about, code, err) }

// warn is note for a warning.
func (l *ledger) warn(about subject, code string, err error) { l.record(l.warnings, about, code, err) }

func (l *ledger) clear(about subject) { l.note(about, "", nil) }

// record logs only changes, as most problems come again every few seconds.
func (l *ledger) record(book map[subject]status.Problem, about subject, code string, err error) {
	old, had := book[about]
	if err == nil {
		if had {
			l.log.Info("problem over", "code", old.Code, "subject", about)
		}
		delete(book, about)
		return
	}
	problem := status.FromError(code, err, remedies[code])
	if old.Code != code {
		l.log.Warn("problem", "code", code, "error", problem.Message, "remedy", problem.Remedy)
	}
	book[about] = problem
}

// failing reports whether something waits for a retry.
func (l *ledger) failing() bool { return len(l.problems) > 0 }

// Report returns the loop's view after its last round. It is safe to call at any time.
func (l *Loop) Report() status.Report { return *l.report.Load() }

func (l *Loop) publish() {
	var silent error
	if l.agentSilent(time.Now()) {
		silent = fmt.Errorf("the node's SPIRE agent offers no certificates: %w", l.streamError)
	}
	l.warn(agent, status.CodeAgentUnavailable, silent)
	l.warnOfNamed(time.Now())
	l.publishHoldings()
	l.report.Store(l.verdicts(&status.Report{
		State:           l.state,
		Current:         l.current(),
		Attestations:    l.attestations,
		LastAttestation: l.lastAttestation,
		Rotations:       maps.Clone(l.rotations),
		Problems:        inOrder(l.problems),
		Warnings:        inOrder(l.warnings),
	}))
}

func inOrder(book map[subject]status.Problem) []status.Problem {
	var problems []status.Problem
	for _, about := range slices.Sorted(maps.Keys(book)) {
		problems = append(problems, book[about])
	}
	return problems
}
