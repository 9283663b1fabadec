package health

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/status"
)

const maxMessage = 1000

// publisher is the state of Publish.
type publisher struct {
	// lastReason is the reason that the previous call wanted to write.
	lastReason string
	// Nothing is written before notBefore. The waits grow while writes fail, or follow each other closely.
	notBefore time.Time
	waits     retry.Backoff
}

// Publish shows the node's status in its condition. It writes only when the verdict or its code has
// changed, and has been the same for two calls.
func (m *Monitor) Publish(ctx context.Context, current status.Status) {
	want, now := conditionFor(current), time.Now()
	steady := want.Reason == m.lastReason
	m.lastReason = want.Reason
	have := m.node.Condition
	switch {
	case !steady, have.Status == want.Status && have.Reason == want.Reason, now.Before(m.notBefore):
		return
	case !m.nodeKnown, m.apiErr != nil, m.cfg.Root.Has(layout.JournalFile): // an unfinished join may yet be rolled back
		return
	case slices.ContainsFunc(current.Problems, func(p status.Problem) bool { return p.Code == status.CodeAttestationPending }):
		return
	case current.Ready && len(*m.faults.Load()) > 0: // after a restart of the daemon, an old fault is in its grace period again
		return
	}
	want.Heartbeat = now.UTC().Truncate(time.Second)
	if want.Transition = want.Heartbeat; have.Status == want.Status {
		want.Transition = have.Transition
	}
	if m.waits.First, m.waits.Max = Tick, healthyPoll; now.Sub(m.notBefore) > healthyPoll {
		m.waits.Reset()
	}
	m.notBefore = now.Add(m.waits.NextBackOff())
	// A healthy node's first condition gets no Event.
	if err := m.cfg.Cluster.SetCondition(ctx, want, have.Status != "" || !current.Ready); err != nil {
		m.cfg.Log.Debug("the Node's condition is not up to date", "error", err)
		return
	}
	m.node.Condition = want
	m.cfg.Log.Info("Node condition changed", "status", want.Status, "reason", want.Reason)
}

func conditionFor(current status.Status) Condition {
	if current.Ready {
		return Condition{Type: layout.ReadyCondition, Status: "True", Reason: "Ready", Message: "spirelet renews this node's certificates, and they work"}
	}
	cause := current.Problems[0]
	// Kubernetes writes reasons as OneWord.
	var reason strings.Builder
	for word := range strings.FieldsFuncSeq(cause.Code, func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') }) {
		reason.WriteString(strings.ToUpper(word[:1]) + word[1:])
	}
	message := fmt.Sprintf("%.*s (%.64s); hint: %.*s", maxMessage, cause.Message, cause.Code, maxMessage, cause.Remedy)
	return Condition{Type: layout.ReadyCondition, Status: "False", Reason: fmt.Sprintf("%.64s", reason.String()), Message: cli.Printable(message)}
}
