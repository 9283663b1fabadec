package azure

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/imds"
	"github.com/spirelet/spirelet/internal/base/retry"
)

const (
	service    = "Azure's metadata service"
	apiVersion = "2021-02-01"
	// maxReply leaves room for 64 KB of user data, which comes with the VM's name.
	maxReply    = 256 << 10
	maxAttempts = 6
	// updateWindow is how long the service may answer 410 while it is updated.
	updateWindow = 70 * time.Second
)

type metadata struct{ imds.Client }

func newMetadata(endpoint string) *metadata {
	// Every process on the VM shares 5 requests a second, hence the jitter.
	return &metadata{imds.New(endpoint, 10*time.Second, retry.Backoff{First: 375 * time.Millisecond, Max: 6 * time.Second, Jitter: 1.0 / 3})}
}

// get decodes the reply at path into value, and asks again until usable accepts it.
func (m *metadata) get(ctx context.Context, path string, value any, usable func() error) error {
	start := time.Now()
	err := m.Retry(ctx, func(attempt int) (again bool, err error) {
		reply, err := m.Send(ctx, http.MethodGet, path, "Metadata", "true", maxReply)
		if err == nil {
			err = decode(reply, value, usable)
		}
		if reply.Status == http.StatusGone {
			return time.Since(start) < updateWindow, err
		}
		return attempt < maxAttempts && reply.Transient(), err
	})
	if err != nil {
		return hint.Wrap(fmt.Errorf("%s: %w", service, err),
			"check that this is an Azure VM, and that it reaches %s from its primary address", m.Endpoint)
	}
	return nil
}

func decode(reply imds.Reply, value any, usable func() error) error {
	if reply.Status != http.StatusOK {
		return fmt.Errorf("status %d: %.200q", reply.Status, reply.Body)
	}
	if len(reply.Body) > maxReply {
		return fmt.Errorf("the reply is larger than %d bytes", maxReply)
	}
	if err := json.Unmarshal(reply.Body, value); err != nil {
		return fmt.Errorf("the reply is malformed: %w", err)
	}
	return usable()
}
