package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/diskowner"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/spireagent"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
)

const (
	// SPIRE dates certificates ten seconds back. Past that, fresh ones are not valid yet.
	clockFailure = 10 * time.Second
	clockWarning = 3 * time.Second
	// minOutage is the shortest SPIRE outage that a node should survive: a reboot of the server, with a margin.
	minOutage     = time.Hour
	agentPatience = 5 * time.Second
)

func checkConfig(_ context.Context, n *node) (string, error) {
	path := n.root.Path(layout.ConfigFile)
	if _, err := config.LoadPartial(path); err != nil {
		return "", err
	}
	if _, err := n.state(); errors.Is(err, errNotJoined) {
		return "", hint.Wrap(errNotJoined, "run the line that `spirelet-server join-command` prints")
	} else if err != nil {
		return "", hint.Wrap(errors.Unwrap(err), "run this as root; a damaged state is written again at the next attestation")
	}
	if _, err := config.Load(path); err != nil {
		return "", err
	}
	return path + " is valid", nil
}

func checkTPM(ctx context.Context, n *node) (string, error) {
	cfg, err := n.settings()
	if err != nil {
		return "", err
	}
	if prover.IsCloud(cfg, n.root) {
		return "", skipped(errors.New("this machine attests with its cloud identity"))
	}
	id, err := prover.TPM(cfg, n.root).Describe(ctx)
	return fmt.Sprintf("%s has the EK %s", cfg.TPM.Device, id.EKHash), err
}

func checkClock(ctx context.Context, n *node) (string, error) {
	var offsets []clockOffset
	if a, err := n.attestation(); err == nil && !a.grant.Time.IsZero() {
		offsets = append(offsets, clockOffset{"the SPIRE server", a.at.Sub(a.grant.Time)})
	}
	// A clock that is far off fails every verified handshake, the attestation's too.
	if granted, err := n.state(); err == nil {
		if theirs, err := kubeapi.Clock(ctx, granted.APIServer); err == nil {
			offsets = append(offsets, clockOffset{"the API server", time.Since(theirs)})
		}
	}
	return judgeClock(offsets)
}

type clockOffset struct {
	peer  string
	ahead time.Duration
}

func judgeClock(offsets []clockOffset) (string, error) {
	if len(offsets) == 0 {
		return "", skipped(errors.New("no server reported its time"))
	}
	worst := slices.MaxFunc(offsets, func(a, b clockOffset) int { return cmp.Compare(a.ahead.Abs(), b.ahead.Abs()) })
	if worst.ahead.Abs() < clockWarning {
		return fmt.Sprintf("within %s of %s", clockWarning, worst.peer), nil
	}
	direction := "ahead of"
	if worst.ahead < 0 {
		direction = "behind"
	}
	err := fmt.Errorf("this machine's clock is %s %s %s", worst.ahead.Abs().Round(time.Second), direction, worst.peer)
	if worst.ahead.Abs() < clockFailure {
		return "", warning(err)
	}
	return "", err
}

func checkServer(_ context.Context, n *node) (string, error) {
	a, err := n.attestation()
	return "attested just now, as " + a.grant.Node, err
}

func checkAgent(ctx context.Context, n *node) (string, error) {
	if _, err := n.state(); err != nil {
		return "", err
	}
	if _, err := runningPID(ctx, layout.AgentUnit); err != nil {
		return "", err
	}
	err := spireagent.Ping(ctx, n.root, agentPatience)
	if errors.Is(err, spireagent.ErrHung) {
		return "", hint.Wrap(err, "the daemon restarts it; if that is down too, run `systemctl restart %s`", layout.AgentUnit)
	}
	for _, problem := range n.status().Warnings {
		if problem.Code == status.CodeAgentUnavailable {
			return "", n.unlessUnattested(problem.Err())
		}
	}
	return layout.AgentUnit + " runs", nil
}

// unlessUnattested skips a fault of the agent that follows from a failed attestation, which checkServer reports.
func (n *node) unlessUnattested(fault error) error {
	if _, err := n.attestation(); err != nil {
		return skipped(errors.New("the agent has no certificates while this machine cannot attest"))
	}
	return fault
}

// runningPID returns a unit's main process, or an error if the unit does not run.
func runningPID(ctx context.Context, unit string) (int, error) {
	pid, err := systemd.MainPID(ctx, unit)
	if err == nil && pid == 0 {
		err = hint.Wrap(fmt.Errorf("%s is not running", unit), "see `journalctl -u %s`", unit)
	}
	return pid, err
}

// checkDaemon shows the daemon's own list, in which causes come before their consequences.
func checkDaemon(_ context.Context, n *node) (string, error) {
	if _, err := n.state(); err != nil {
		return "", err
	}
	return judgeStatus(n.status())
}

func judgeStatus(current status.Status) (string, error) {
	var faults findings
	for _, problem := range current.Problems {
		if cause := current.Problems[0]; problem.Remedy == status.Remedy(status.CodeCredentialExpired) && cause.Remedy != problem.Remedy {
			problem.Remedy = "that follows from " + cause.Code + ", above"
		}
		faults = append(faults, problem.Err())
	}
	for _, problem := range current.Warnings {
		faults = append(faults, warning(problem.Err()))
	}
	return "ready, and every certificate was renewed in time", faults.orNil()
}

func checkLifetimes(_ context.Context, n *node) (string, error) {
	granted, err := n.state()
	if err != nil {
		return "", err
	}
	if cfg, err := config.Load(n.root.Path(layout.ConfigFile)); err == nil {
		if err := kubelet.CheckMode(cfg.CredentialMode, granted); err != nil {
			return "", err
		}
	}
	var parts []string
	for _, role := range granted.Needed() {
		parts = append(parts, fmt.Sprintf("%s %s", role, granted.Lifetime(role)))
	}
	outage := lifetime.Outage(granted.Lifetime(identity.KubeletClient))
	seen := fmt.Sprintf("%s; the node keeps working for %s without SPIRE", strings.Join(parts, ", "), outage)
	if outage < minOutage {
		return "", warning(errors.New(seen))
	}
	return seen, nil
}

func checkCloud(ctx context.Context, n *node) (string, error) {
	cfg, err := n.settings()
	if err != nil {
		return "", err
	}
	if !prover.IsCloud(cfg, n.root) {
		return "", skipped(errors.New("this machine attests with its TPM"))
	}
	prover, err := prover.Prover(cfg, n.root)
	if err != nil {
		return "", err
	}
	record, err := diskowner.Load(n.root)
	if err != nil {
		return "", err
	}
	machine, err := hostkey.Machine(ctx, prover)
	if err == nil && record.IsOther(machine) {
		err = hint.Wrap(fmt.Errorf("this is %s, and its disk is a copy, made from %s", machine, record.Machine), rejoin)
	}
	return "the metadata service says that this is " + machine, err
}
