package restart

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/process"
)

const (
	// startPatience covers the kubelet's first two back-offs, of 10 and 20 seconds.
	startPatience = 25 * time.Second
	// startSettle is for the runtime to tell the kubelet that the container runs.
	startSettle = time.Second
	startPoll   = 250 * time.Millisecond
)

// Ended holds the containers that were ended for the kubelet to start again. A kubelet that is restarted
// meanwhile abandons the start, and its successor counts that as a crash and backs off. A nil one holds none.
type Ended struct {
	mu         sync.Mutex
	containers []ended
}

type ended struct {
	process.Process
	at time.Time
}

// Add records a container. Call it before ending the container.
func (e *Ended) Add(p process.Process) {
	if e == nil || !p.Contained {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.containers = append(slices.DeleteFunc(e.containers, ended.over), ended{p, time.Now()})
}

// AwaitStarts returns once each container runs again, or startPatience has passed for it.
func (e *Ended) AwaitStarts(ctx context.Context) {
	for e.waiting() {
		if !retry.Sleep(ctx, startPoll) {
			return
		}
	}
}

func (e *Ended) waiting() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.containers = slices.DeleteFunc(e.containers, ended.over)
	return len(e.containers) > 0
}

func (c ended) over() bool {
	return time.Since(c.at) > startPatience || slices.ContainsFunc(c.WithSameName(), func(p process.Process) bool {
		return p.PID != c.PID && p.Started.After(c.Started) && time.Since(p.Started) >= startSettle
	})
}
