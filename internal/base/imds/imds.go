// Package imds is a client of a cloud's instance metadata service. The clouds'
// own SDKs would obey the proxies and variables of the node's environment, and
// read a reply of any size.
package imds

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
)

// The same on every cloud. It is an address, so that whoever answers DNS cannot choose the server.
const defaultEndpoint = "http://169.254.169.254"

// Client talks to one service.
type Client struct {
	Endpoint string
	HTTP     *http.Client
	// Waits lie between the attempts of Retry.
	Waits retry.Backoff
}

// New returns a client. It follows no redirect and uses no proxy: a proxy would
// see the reply, or answer for its own machine.
func New(endpoint string, timeout time.Duration, waits retry.Backoff) Client {
	return Client{
		Endpoint: strings.TrimSuffix(cmp.Or(endpoint, defaultEndpoint), "/"),
		Waits:    waits,
		HTTP: &http.Client{
			Transport:     &http.Transport{DisableKeepAlives: true, MaxResponseHeaderBytes: 16 << 10},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
			Timeout:       timeout,
		},
	}
}

// Reply is the service's answer. Its body may be a secret.
type Reply struct {
	// Status is 0 if there was no answer.
	Status int
	Header http.Header
	Body   []byte
}

// Transient reports whether a request that failed with this reply may succeed
// later: it got no answer, an unusable 200, a rate limit or a server error.
func (r Reply) Transient() bool {
	return r.Status == 0 || r.Status == http.StatusOK || r.Status == http.StatusTooManyRequests || r.Status >= 500
}

// Send makes one request with one header, and reads up to limit+1 bytes of the
// body, so that the caller can tell one that is too long. A status is no error.
func (c Client) Send(ctx context.Context, method, path, header, value string, limit int64) (Reply, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.Endpoint+path, nil)
	if err != nil {
		return Reply{Status: http.StatusBadRequest}, err
	}
	request.Header.Set(header, value)
	response, err := c.HTTP.Do(request)
	if err != nil {
		return Reply{}, err
	}
	defer response.Body.Close()
	reply := Reply{Status: response.StatusCode, Header: response.Header}
	if reply.Body, err = io.ReadAll(io.LimitReader(response.Body, limit+1)); err != nil && reply.Status == http.StatusOK {
		return reply, fmt.Errorf("reading the reply: %w", err)
	}
	return reply, nil
}

// Retry calls try, with the attempt's number from 1 on, until it succeeds, asks
// for no further attempt, or ctx ends.
func (c Client) Retry(ctx context.Context, try func(attempt int) (again bool, err error)) error {
	attempt, again := 0, false
	err := retry.Poll(ctx, c.Waits, func() (err error) {
		attempt++
		if again, err = try(attempt); !again {
			return retry.Permanent(err)
		}
		return err
	})
	if err != nil && again {
		return fmt.Errorf("%w: %w", err, ctx.Err())
	}
	return err
}
