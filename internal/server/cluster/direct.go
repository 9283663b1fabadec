package cluster

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"k8s.io/client-go/rest"

	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

// At returns a client of one API server, at HOST:PORT. It still verifies the endpoint's name.
func (c *Client) At(address string) (*Client, error) {
	config := rest.CopyConfig(c.config)
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return (&net.Dialer{Timeout: handshakeTimeout}).DialContext(ctx, network, address)
	}
	if own, ok := config.Transport.(*http.Transport); ok {
		own = own.Clone()
		own.DialContext, config.Transport = dial, own
	} else {
		config.Dial, config.Proxy = dial, func(*http.Request) (*url.URL, error) { return nil, nil }
	}
	return newClient(config)
}

// HasLoaded reports whether the API server denies by the list with this serial, or by a later one.
func (c *Client) HasLoaded(ctx context.Context, serial uint64) (bool, error) {
	answer, err := c.reviewAccess(ctx, accessRequest{User: denylist.ProbeUser, Groups: []string{denylist.ProbeGroup(serial)}, Path: &pathAccess{Verb: "get", Path: "/"}})
	if err != nil {
		return false, fmt.Errorf("asking for the deny list: %w", err)
	}
	return denylist.Loaded(answer.Denied, answer.EvaluationError), nil
}

// StaleTokensMetric counts the requests whose token would have expired, had it not been extended.
const StaleTokensMetric = "serviceaccount_stale_tokens_total"

// StaleTokens returns the StaleTokensMetric of the API server at HOST:PORT.
func (c *Client) StaleTokens(ctx context.Context, address string) (int64, error) {
	own, err := c.At(address)
	if err != nil {
		return 0, err
	}
	connection, err := rest.HTTPClientFor(own.config)
	if err != nil {
		return 0, err
	}
	defer connection.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimSuffix(c.Server, "/")+"/metrics", nil)
	if err != nil {
		return 0, err
	}
	response, err := connection.Do(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	lines := bufio.NewScanner(response.Body)
	for lines.Scan() {
		if value, ok := strings.CutPrefix(lines.Text(), StaleTokensMetric+" "); ok {
			count, err := strconv.ParseFloat(value, 64)
			return int64(count), err
		}
	}
	if err := lines.Err(); err != nil {
		return 0, err
	}
	return 0, fmt.Errorf("/metrics answers %s, without %s", response.Status, StaleTokensMetric)
}
