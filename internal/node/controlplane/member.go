package controlplane

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
)

const (
	// The API servers may be down because etcd lacks the new CAs, and then nobody can take the restart lock. So once none
	// has answered for lockPatience, each member restarts in its own time slot. After quorumPatience it does so even if that
	// breaks the quorum.
	lockPatience   = time.Minute
	quorumPatience = 10 * time.Minute
	// No restart begins in the last slotGap of a time slot, which allows for clocks that differ.
	slotLength = 40 * time.Second
	slotGap    = 10 * time.Second
	endPoll    = 100 * time.Millisecond
)

// Action carries out an output's reload.
type Action func(context.Context, config.Output) error

// Member guards the reloads that restart this host's etcd member.
type Member struct {
	lock *RestartLock
	log  *slog.Logger
	now  func() time.Time

	mu sync.Mutex
	// waiting says, by output, what its reload waits for.
	waiting map[string]string
}

// NewMember takes the lock that the host's APIServer has, whose Probe releases it.
func NewMember(lock *RestartLock, log *slog.Logger) *Member {
	return &Member{lock: lock, log: log, now: time.Now, waiting: map[string]string{}}
}

// Reload calls run. If that restarts the member, it does so
// only under the restart lock and while the quorum allows, and otherwise returns restart.ErrPostponed.
func (m *Member) Reload(ctx context.Context, output config.Output, run Action) (err error) {
	defer func() { m.note(output.Name, err) }()
	action := output.Reload
	if action.Process != etcdProgram && action.Unit == "" || !IsHostOrPrepared(m.lock.root) {
		return run(ctx, output)
	}
	var readers []process.Process
	if action.Process != "" {
		if readers = process.Readers(m.lock.root, etcdProgram, output.Folder, output.Paths()); len(readers) == 0 {
			return nil // run could signal a member that starts just now
		}
	}
	members, err := process.Find(m.lock.root, etcdProgram)
	if err != nil {
		return fmt.Errorf("%w: %w", restart.ErrPostponed, err)
	}
	// etcd reloads nothing on any signal, so whatever is aimed at it counts as a restart.
	p := restart.Oldest(slices.DeleteFunc(members, func(p process.Process) bool {
		ofUnit := action.Unit != "" && !p.Contained && p.Service() == action.Unit
		return !ofUnit && !slices.ContainsFunc(readers, func(reader process.Process) bool { return reader.PID == p.PID })
	}))
	if p.PID == 0 {
		return run(ctx, output)
	}
	if m.hasLoaded(p, output) {
		return nil
	}
	return m.restart(ctx, p, output, run)
}

func (m *Member) restart(ctx context.Context, p process.Process, output config.Output, run Action) error {
	m.lock.mu.Lock()
	defer m.lock.mu.Unlock()
	if err := m.admit(ctx, p); err != nil {
		return fmt.Errorf("%w: %w", restart.ErrPostponed, err)
	}
	if !p.Alive() {
		return nil // its successor has read the files
	}
	m.lock.readySince = time.Time{}
	m.lock.host.Ended.Add(p)
	if err := run(ctx, output); err != nil {
		return err
	}
	// Wait for the old process to end. Until then it could pass for a restarted member that is ready.
	ctx, cancel := context.WithTimeout(ctx, output.Reload.Timeout)
	defer cancel()
	for p.Alive() {
		if !retry.Sleep(ctx, endPoll) {
			break
		}
	}
	return nil
}

func (m *Member) hasLoaded(p process.Process, output config.Output) bool {
	files := output.Paths()
	return len(files) > 0 && !p.Lost(output.Folder) && !slices.ContainsFunc(files, func(file string) bool {
		info, err := os.Stat(m.lock.root.Path(file))
		return err != nil || !info.ModTime().Before(p.Started)
	})
}

// admit returns what stands in the way of a restart now.
func (m *Member) admit(ctx context.Context, p process.Process) error {
	q, err := readQuorum(ctx, m.lock.root, p.Args)
	if err != nil {
		return err
	}
	if p.Contained {
		if err := m.lock.host.KubeletUp(ctx); err != nil {
			return fmt.Errorf("only the kubelet would start it again, and %w", err)
		}
	}
	// While the quorum forbids the restart, the lock is only read, and stays free for the API servers.
	lockErr := m.lock.take(ctx, m.now(), q.check() == nil)
	outage := errors.Is(lockErr, errNoAPIServer)
	switch {
	case outage && m.now().Sub(m.lock.outageSince) < lockPatience, !outage && lockErr != nil:
		return lockErr
	case !outage && q.check() != nil:
		return q.check()
	}
	// Taking the lock took time, in which another member may have gone.
	if q, err = readQuorum(ctx, m.lock.root, p.Args); err != nil {
		return err
	}
	if !outage {
		return q.check()
	}
	if err := q.check(); err != nil && m.now().Sub(m.lock.outageSince) < quorumPatience {
		return err
	}
	if !q.inOwnSlot(m.now()) {
		return lockErr
	}
	m.log.Warn("restarting etcd without the restart lock", "error", lockErr)
	return nil
}

func (q quorum) inOwnSlot(now time.Time) bool {
	sinceStart := time.Duration(now.UnixNano())%(time.Duration(q.members)*slotLength) - time.Duration(q.rank)*slotLength
	return q.members == 1 || sinceStart >= 0 && sinceStart < slotLength-slotGap
}

func (m *Member) note(output string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !errors.Is(err, restart.ErrPostponed) {
		delete(m.waiting, output)
	} else if m.waiting[output] != err.Error() {
		m.waiting[output] = err.Error()
		m.log.Info("etcd waits for its restart", "output", output, "reason", err)
	}
}

// PendingReason says why a restart that is due has not been made, or returns "".
func (m *Member) PendingReason() (reason string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for output, obstacle := range m.waiting {
		reason = max(reason, "the output "+output+" changed after it started; "+obstacle)
	}
	return reason
}
