package aws

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/imds"
	"github.com/spirelet/spirelet/internal/base/retry"
)

const (
	maxReply = 16 << 10
	attempts = 5
)

// metadata is a client of IMDSv2.
type metadata struct{ imds.Client }

func newMetadata(endpoint string) *metadata {
	return &metadata{imds.New(endpoint, 2*time.Second, retry.Backoff{First: 200 * time.Millisecond, Max: 2 * time.Second})}
}

func (m *metadata) get(ctx context.Context, path string) ([]byte, error) {
	var reply imds.Reply
	err := m.Retry(ctx, func(attempt int) (again bool, err error) {
		reply, err = m.getOnce(ctx, path)
		// The next attempt gets a new session token, which may end a 401.
		return attempt < attempts && (reply.Transient() || reply.Status == http.StatusUnauthorized), err
	})
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("asking the EC2 metadata service: %w", err),
			"the instance needs HttpEndpoint=enabled in its metadata options, and spirelet needs the host's network")
	}
	return reply.Body, nil
}

func (m *metadata) getOnce(ctx context.Context, path string) (imds.Reply, error) {
	reply, err := m.send(ctx, http.MethodPut, "/latest/api/token", "X-Aws-Ec2-Metadata-Token-Ttl-Seconds", "60")
	if err != nil {
		return reply, fmt.Errorf("for a session token: %w", err)
	}
	// With an empty token the next request would be one of IMDSv1.
	token := string(reply.Body)
	if token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return reply, errors.New("it sent no valid session token")
	}
	if reply, err = m.send(ctx, http.MethodGet, path, "X-Aws-Ec2-Metadata-Token", token); err != nil {
		return reply, fmt.Errorf("for %s: %w", path, err)
	}
	return reply, nil
}

func (m *metadata) send(ctx context.Context, method, path, header, value string) (imds.Reply, error) {
	reply, err := m.Send(ctx, method, path, header, value, maxReply)
	switch {
	case err != nil:
		return reply, err
	case reply.Status != http.StatusOK:
		return reply, fmt.Errorf("status %d", reply.Status)
	case len(reply.Body) > maxReply:
		return reply, fmt.Errorf("the reply is over the limit of %d bytes", maxReply)
	}
	return reply, nil
}
