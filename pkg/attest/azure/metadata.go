package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
)

const (
	service         = "Azure's metadata service"
	defaultEndpoint = "http://169.254.169.254"
	apiVersion      = "2021-02-01"
	// maxReply leaves room for 64 KB of user data, which comes with the VM's name.
	maxReply       = 256 << 10
	requestTimeout = 10 * time.Second

	maxAttempts = 6
	firstDelay  = 250 * time.Millisecond
	maxDelay    = 4 * time.Second
	// updateWindow is how long the service may answer 410 while it is updated.
	updateWindow = 70 * time.Second
)

type metadata struct {
	endpoint string
	client   *http.Client
}

func newMetadata(endpoint string) *metadata {
	return &metadata{
		endpoint: strings.TrimSuffix(cmp.Or(endpoint, defaultEndpoint), "/"),
		client:   hostkey.MetadataClient(requestTimeout),
	}
}

// get decodes the reply at path into reply, and asks again until usable accepts it.
func (m *metadata) get(ctx context.Context, path string, reply any, usable func() error) error {
	start := time.Now()
	for attempt, delay := 1, firstDelay; ; attempt, delay = attempt+1, min(2*delay, maxDelay) {
		status, err := m.getOnce(ctx, path, reply)
		if err == nil {
			if err = usable(); err == nil {
				return nil
			}
		}
		err = hint.Wrap(fmt.Errorf("%s: %w", service, err),
			"check that this is an Azure VM, and that it reaches %s from its primary address", m.endpoint)
		if !shouldRetry(status, attempt, time.Since(start)) {
			return err
		}
		// Every process on the VM shares 5 requests a second, hence the jitter.
		select {
		case <-time.After(delay + rand.N(delay/2)):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}

// shouldRetry takes a status of 0 for a request that got no answer.
func shouldRetry(status, attempt int, elapsed time.Duration) bool {
	switch {
	case status == http.StatusGone:
		return elapsed < updateWindow
	case status == 0, status == http.StatusOK, status == http.StatusTooManyRequests, status >= http.StatusInternalServerError:
		return attempt < maxAttempts
	}
	return false
}

func (m *metadata) getOnce(ctx context.Context, path string, reply any) (status int, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, m.endpoint+path, nil)
	if err != nil {
		return http.StatusBadRequest, err
	}
	request.Header.Set("Metadata", "true")
	response, err := m.client.Do(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxReply+1))
	switch {
	case response.StatusCode != http.StatusOK:
		err = fmt.Errorf("status %d: %.200q", response.StatusCode, body)
	case err != nil:
		err = fmt.Errorf("reading the reply: %w", err)
	case len(body) > maxReply:
		err = fmt.Errorf("the reply is larger than %d bytes", maxReply)
	default:
		if err = json.Unmarshal(body, reply); err != nil {
			err = fmt.Errorf("the reply is malformed: %w", err)
		}
	}
	return response.StatusCode, err
}
