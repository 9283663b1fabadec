package clustersync

import (
	"context"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/server/cluster"
)

const (
	// A client is replaced at renewAfter, or at retryAfter if a request has failed.
	renewAfter  = 10 * time.Minute
	retryAfter  = 10 * time.Second
	mintTimeout = 3 * time.Second
)

// connection holds the sync's client. A new one has a new certificate, and the policy's present URL and CA.
type connection struct {
	connect func(context.Context) (*cluster.Client, error)

	mu      sync.Mutex
	current *cluster.Client
	// tried is the time of the last call of connect.
	tried  time.Time
	failed bool
}

// client goes on with the old client while SPIRE gives no new certificate.
func (c *connection) client(ctx context.Context) (*cluster.Client, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if age := time.Since(c.tried); c.current != nil && (age < retryAfter || !c.failed && age < renewAfter) {
		return c.current, nil
	}
	ctx, cancel := context.WithTimeout(ctx, mintTimeout)
	defer cancel()
	next, err := c.connect(ctx)
	if c.tried, c.failed = time.Now(), err != nil; err == nil {
		c.current = next
	} else if c.current == nil {
		return nil, err
	}
	return c.current, nil
}

// noteFailure makes client connect again after retryAfter, because the root, the cluster's CA or the clock may have changed.
func (c *connection) noteFailure() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failed = true
}
