package controlplane

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
)

const (
	// A restart waits until no revocation has come for batchQuiet, but no longer than batchLimit.
	batchQuiet = 10 * time.Second
	batchLimit = time.Minute

	// The kubelet takes each restart of a container for a crash. It waits 0, 10, 20 and 40 seconds and
	// so on, up to five minutes, and forgets after ten. So only quickRestarts in a row are made for revocations.
	quickRestarts  = 4
	kubeletForgets = 10*time.Minute + 30*time.Second
)

// Revocation is the latest revocation in this host's authorization file.
type Revocation struct {
	// CloseFrom is the deny list's, or 0 if there is none.
	CloseFrom uint64
	// Written is when the file first held it. It is zero if that was before this boot.
	Written time.Time
	// Loaded is set once the running API server has taken the file, which shows that it can start on it.
	Loaded bool
}

// revocationRestarts decides when the API server must restart to end a revoked machine's watches, which are authorized only once.
// It goes by the API server's start time, so a restart by anyone counts, and a new daemon reaches the same answer.
type revocationRestarts struct {
	// closed is the highest CloseFrom that the API server had when it started.
	closed atomic.Uint64
	// written is when the revocation in closed was written. It changes if the host stops denying and starts again.
	written time.Time
	// pending is the CloseFrom that waits for a restart. Its revocations came between first and last.
	pending     uint64
	first, last time.Time
	// recentRestarts counts the restarts that the kubelet still remembers.
	recentRestarts int
}

// stale returns the oldest API server that would deny the machine if it were restarted, or the zero Process.
// One that is shutting down counts: it serves its watches until it exits.
func (c *revocationRestarts) stale(root layout.Root, latest Revocation) process.Process {
	if latest.CloseFrom == c.closed.Load() && latest.Written.Sub(c.written).Abs() < time.Second {
		return process.Process{} // nothing has changed, so skip the search of /proc
	}
	if latest.CloseFrom <= c.closed.Load() {
		c.closed.Store(0)
	}
	if latest.CloseFrom == 0 {
		return process.Process{}
	}
	found, _ := process.Find(root, apiServerProgram)
	open := slices.DeleteFunc(slices.Clone(found), func(p process.Process) bool {
		return onAuthorizationFile(p) && !p.Started.Before(latest.Written)
	})
	if len(found) > 0 && len(open) == 0 {
		c.closed.Store(latest.CloseFrom)
		c.written = latest.Written
	}
	return restart.Oldest(slices.DeleteFunc(open, func(p process.Process) bool { return !onAuthorizationFile(p) }))
}

func (c *revocationRestarts) need(root layout.Root, latest Revocation, now time.Time) restart.Need {
	if c.stale(root, latest).PID == 0 {
		c.pending = 0
		return restart.Need{}
	}
	if c.pending == 0 {
		c.first = now
	}
	if c.pending != latest.CloseFrom {
		c.pending, c.last = latest.CloseFrom, now
	}
	if now.Sub(c.last) < batchQuiet && now.Sub(c.first) < batchLimit {
		return restart.Need{}
	}
	return restart.Need{Reason: "a revoked machine may have connections open to it"}
}

// obstacle says why a restart would keep the API server down for long.
func (c *revocationRestarts) obstacle(p process.Process, latest Revocation, now time.Time) error {
	if !latest.Loaded {
		return errors.New("it has not been seen to load " + layout.AuthorizationFile + ", and might not start on it")
	}
	if wait := kubeletForgets - now.Sub(p.Started); p.Contained && c.recentRestarts >= quickRestarts && wait > 0 {
		return fmt.Errorf("after %d restarts in a row the kubelet would keep it down for minutes, so it waits until %s", c.recentRestarts, now.Add(wait).Round(time.Minute).UTC().Format("15:04 MST"))
	}
	return nil
}

func (c *revocationRestarts) restarted(p process.Process, now time.Time) {
	if now.Sub(p.Started) >= kubeletForgets {
		c.recentRestarts = 0
	}
	c.recentRestarts++
}
