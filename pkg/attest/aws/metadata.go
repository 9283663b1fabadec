package aws

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
)

const (
	maxReply = 16 << 10
	attempts = 5
)

// metadata is a client of IMDSv2. The SDK's would obey the AWS_* variables and
// proxies of the node's environment, and read a reply of any size.
type metadata struct {
	endpoint string
	client   *http.Client
	// backoff is the first wait between attempts. It doubles.
	backoff time.Duration
}

func newMetadata(endpoint string) *metadata {
	return &metadata{
		endpoint: strings.TrimSuffix(cmp.Or(endpoint, "http://169.254.169.254"), "/"),
		backoff:  200 * time.Millisecond,
		client:   hostkey.MetadataClient(2 * time.Second),
	}
}

// statusError is a reply other than 200.
type statusError int

func (s statusError) Error() string { return fmt.Sprintf("status %d", int(s)) }

// lasting says whether asking again at once is useless. A 401 passes with a new token.
func (s statusError) lasting() bool {
	return s < 500 && s != http.StatusUnauthorized && s != http.StatusTooManyRequests
}

func (m *metadata) get(ctx context.Context, path string) ([]byte, error) {
	for attempt := 1; ; attempt++ {
		data, err := m.getOnce(ctx, path)
		if err == nil {
			return data, nil
		}
		if status, ok := errors.AsType[statusError](err); attempt == attempts || ok && status.lasting() {
			return nil, hint.Wrap(fmt.Errorf("asking the EC2 metadata service: %w", err),
				"the instance needs HttpEndpoint=enabled in its metadata options, and spirelet the host's network")
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("asking the EC2 metadata service: %w, after %w", ctx.Err(), err)
		case <-time.After(m.backoff << (attempt - 1)):
		}
	}
}

func (m *metadata) getOnce(ctx context.Context, path string) ([]byte, error) {
	token, err := m.send(ctx, http.MethodPut, "/latest/api/token", "X-Aws-Ec2-Metadata-Token-Ttl-Seconds", "60")
	if err != nil {
		return nil, fmt.Errorf("for a session token: %w", err)
	}
	// With an empty token the next request would be one of IMDSv1.
	if len(token) == 0 || strings.ContainsFunc(string(token), func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("it sent no valid session token")
	}
	data, err := m.send(ctx, http.MethodGet, path, "X-Aws-Ec2-Metadata-Token", string(token))
	if err != nil {
		return nil, fmt.Errorf("for %s: %w", path, err)
	}
	return data, nil
}

func (m *metadata) send(ctx context.Context, method, path, header, value string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, m.endpoint+path, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set(header, value)
	reply, err := m.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return nil, statusError(reply.StatusCode)
	}
	data, err := io.ReadAll(io.LimitReader(reply.Body, maxReply+1))
	if len(data) > maxReply {
		return nil, fmt.Errorf("the reply is over the limit of %d bytes", maxReply)
	}
	return data, err
}
