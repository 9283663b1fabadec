package gcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
)

const (
	// The address, not metadata.google.internal: whoever answers DNS must not choose the server.
	defaultEndpoint = "http://169.254.169.254"
	// Google says that a 503 clears in seconds. The pauses add up to between 6 and 13.
	attempts   = 6
	firstPause = 200 * time.Millisecond
)

var errNotFound = errors.New("it answered 404 Not Found")

// metadata is a client of the metadata server. Google's own takes its host
// from the environment, and reads replies of any size.
type metadata struct {
	endpoint string
	client   *http.Client
}

func newMetadata(endpoint string) *metadata {
	return &metadata{
		endpoint: strings.TrimSuffix(cmp.Or(endpoint, defaultEndpoint), "/"),
		client:   hostkey.MetadataClient(10 * time.Second),
	}
}

func (m *metadata) get(ctx context.Context, key string, query url.Values) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, m.endpoint+"/computeMetadata/v1/"+key, nil)
	if err != nil {
		return "", fmt.Errorf("the metadata endpoint: %w", err)
	}
	request.URL.RawQuery = query.Encode()
	request.Header.Set("Metadata-Flavor", "Google")

	for attempt, pause := 1, firstPause; ; attempt, pause = attempt+1, pause*2 {
		value, passing, err := m.try(request)
		if err == nil {
			return value, nil
		}
		err = fmt.Errorf("asking the Compute Engine metadata server for %s: %w", key, err)
		if !passing || attempt == attempts {
			return "", err
		}
		select {
		case <-time.After(pause + rand.N(pause)):
		case <-ctx.Done():
			return "", err
		}
	}
}

// try makes one request, and says whether its failure may pass. It never quotes a reply, which may be a token.
func (m *metadata) try(request *http.Request) (value string, passing bool, err error) {
	response, err := m.client.Do(request)
	if err != nil {
		return "", true, err
	}
	defer response.Body.Close()
	switch status := response.StatusCode; {
	case status == http.StatusNotFound:
		return "", false, errNotFound
	case status != http.StatusOK:
		return "", status == http.StatusTooManyRequests || status >= 500, fmt.Errorf("it answered %d %s", status, http.StatusText(status))
	case response.Header.Get("Metadata-Flavor") != "Google":
		return "", false, errors.New("something else answered: the reply has no Metadata-Flavor header")
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, gcpwire.MaxToken+1))
	if err != nil {
		return "", true, fmt.Errorf("reading the reply: %w", err)
	}
	if len(body) > gcpwire.MaxToken {
		return "", false, fmt.Errorf("the reply is longer than %d bytes", gcpwire.MaxToken)
	}
	return strings.TrimSpace(string(body)), false, nil
}
