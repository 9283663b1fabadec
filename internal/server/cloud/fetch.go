package cloud

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"time"
)

// RequestTimeout bounds one request to a cloud.
const RequestTimeout = 15 * time.Second

// Fetch returns a reply with its whole body, unless that has more than limit
// bytes. The reply's Body reads the same again, and needs no closing.
func Fetch(client *http.Client, request *http.Request, limit int) (http.Response, []byte, error) {
	reply, err := client.Do(request)
	if err != nil {
		return http.Response{}, nil, err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(io.LimitReader(reply.Body, int64(limit)+1))
	if err != nil {
		return http.Response{}, nil, fmt.Errorf("reading the reply: %w", err)
	}
	if len(body) > limit {
		return http.Response{}, nil, fmt.Errorf("the reply is larger than %d bytes", limit)
	}
	whole := *reply
	whole.Body = io.NopCloser(bytes.NewReader(body))
	return whole, body, nil
}

// BoundedClient is an HTTP client for a cloud's SDK, which would read a reply of any size.
type BoundedClient struct {
	Client *http.Client
	Limit  int
}

// Do fails if the reply has more than Limit bytes.
func (c BoundedClient) Do(request *http.Request) (*http.Response, error) {
	reply, _, err := Fetch(c.Client, request, c.Limit)
	if err != nil {
		return nil, err
	}
	return &reply, nil
}
