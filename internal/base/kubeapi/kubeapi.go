// Package kubeapi makes the few requests that a node sends to the API server.
// client-go would do, at the cost of memory on every node and of start-up time
// in every run of the exec plugin.
package kubeapi

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/version"
)

const (
	requestTimeout = 10 * time.Second
	dialTimeout    = 3 * time.Second
	maxResponse    = 4 << 20
)

// Client is one identity at one API server.
type Client struct {
	server    string
	transport *http.Transport
	token     string
}

// New returns a client that shows cert, if there is one.
func New(server string, caPEM []byte, cert *tls.Certificate) (*Client, error) {
	config := &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	if !config.RootCAs.AppendCertsFromPEM(caPEM) {
		return nil, errors.New("the cluster CA holds no certificate")
	}
	if cert != nil {
		// Like client-go, show it even if the server does not list its issuer:
		// the answer is then a clear 401, and not an anonymous request.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
	}
	return &Client{server: strings.TrimSuffix(server, "/"), transport: &http.Transport{
		Proxy:           http.ProxyFromEnvironment,
		DialContext:     (&net.Dialer{Timeout: dialTimeout}).DialContext,
		TLSClientConfig: config,
		IdleConnTimeout: 5 * time.Second,
	}}, nil
}

// At returns a client that connects to address (host:port) in place of the
// endpoint, and still verifies the endpoint's name.
func (c *Client) At(address string) *Client {
	transport := c.transport.Clone()
	transport.Proxy = nil
	transport.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return c.transport.DialContext(ctx, network, address)
	}
	return &Client{c.server, transport, c.token}
}

// WithToken returns a client that also sends a bearer token.
func (c *Client) WithToken(token string) *Client { return &Client{c.server, c.transport, token} }

// Close drops the client's connections now. Unused, they end by themselves.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// StatusError is an answer other than success.
type StatusError struct {
	Code    int
	Message string
}

func (e *StatusError) Error() string {
	return fmt.Sprintf("the API server answered %d: %s", e.Code, e.Message)
}

// Code returns the HTTP status behind err, or 0.
func Code(err error) int {
	if status, ok := errors.AsType[*StatusError](err); ok {
		return status.Code
	}
	return 0
}

// The ContentTypes of patches.
const (
	MergePatch     = "application/merge-patch+json"
	StrategicPatch = "application/strategic-merge-patch+json"
)

// Request is one call. ContentType defaults to JSON.
type Request struct {
	Method, Path, ContentType string
	Body                      []byte
}

// Get decodes the object at path into out, unless that is nil.
func (c *Client) Get(ctx context.Context, path string, out any) error {
	return c.Do(ctx, Request{Method: http.MethodGet, Path: path}, out)
}

// Patch sends patch, encoded as JSON, as a merge patch of the object at path.
func (c *Client) Patch(ctx context.Context, path string, patch any) error {
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	return c.Do(ctx, Request{Method: http.MethodPatch, Path: path, ContentType: MergePatch, Body: body}, nil)
}

// route names the proxy that a request takes, if any. Only its host: the URL may hold a password.
func (c *Client) route(request *http.Request) string {
	if c.transport.Proxy != nil {
		if proxy, _ := c.transport.Proxy(request); proxy != nil {
			return " through the proxy " + proxy.Host + " (HTTPS_PROXY, with no match in NO_PROXY)"
		}
	}
	return ""
}

// send returns the answer, whatever its status. The caller closes its body.
func (c *Client) send(ctx context.Context, r Request) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, r.Method, c.server+r.Path, bytes.NewReader(r.Body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", cmp.Or(r.ContentType, "application/json"))
	request.Header.Set("Accept", "application/json")
	request.Header.Set("User-Agent", "spirelet/"+version.Version)
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	// No http.Client: it would follow a redirect with our certificate.
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("reaching %s%s: %w", c.server, c.route(request), err)
	}
	return response, nil
}

// Do sends the request, and decodes the answer into out unless that is nil.
func (c *Client) Do(ctx context.Context, r Request, out any) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, err := c.send(ctx, r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxResponse))
	if err != nil {
		return fmt.Errorf("reading from %s: %w", c.server, err)
	}
	if response.StatusCode/100 != 2 {
		status := struct {
			Message string `json:"message"`
		}{http.StatusText(response.StatusCode)}
		// Neither a load balancer's error page nor an authorizer's failure is a Status object.
		if json.Unmarshal(body, &status) != nil && bytes.Contains(body, []byte(layout.DenyWebhookURL)) {
			status.Message = deniedMessage
		}
		return &StatusError{response.StatusCode, status.Message}
	}
	if out == nil {
		return nil
	}
	return json.Unmarshal(body, out)
}
