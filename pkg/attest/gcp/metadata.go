package gcp

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/imds"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
)

// Google says that a 503 clears in seconds. The waits add up to between 6 and 13 seconds.
const (
	attempts = 6
	// firstPause is the shortest first wait; jitter makes it up to twice as long.
	firstPause = 200 * time.Millisecond
)

var errNotFound = errors.New("it answered 404 Not Found")

type metadata struct{ imds.Client }

func newMetadata(endpoint string) *metadata {
	return &metadata{imds.New(endpoint, 10*time.Second, retry.Backoff{First: 2 * firstPause, Max: 7 * time.Second, Jitter: 0.5})}
}

func (m *metadata) get(ctx context.Context, key string, query url.Values) (string, error) {
	target := url.URL{Path: "/computeMetadata/v1/" + key, RawQuery: query.Encode()}
	var reply imds.Reply
	err := m.Retry(ctx, func(attempt int) (again bool, err error) {
		reply, err = m.Send(ctx, http.MethodGet, target.String(), "Metadata-Flavor", "Google", gcpwire.MaxToken)
		if err == nil && reply.Status == http.StatusOK {
			return false, checkReply(reply)
		}
		if err == nil {
			err = statusError(reply.Status)
		}
		return attempt < attempts && reply.Transient(), err
	})
	if err != nil {
		return "", fmt.Errorf("asking the Compute Engine metadata server for %s: %w", key, err)
	}
	return strings.TrimSpace(string(reply.Body)), nil
}

// statusError does not quote the reply, which may be a token.
func statusError(status int) error {
	if status == http.StatusNotFound {
		return errNotFound
	}
	return fmt.Errorf("it answered %d %s", status, http.StatusText(status))
}

func checkReply(reply imds.Reply) error {
	if reply.Header.Get("Metadata-Flavor") != "Google" {
		return errors.New("something else answered: the reply has no Metadata-Flavor header")
	}
	if len(reply.Body) > gcpwire.MaxToken {
		return fmt.Errorf("the reply is longer than %d bytes", gcpwire.MaxToken)
	}
	return nil
}
