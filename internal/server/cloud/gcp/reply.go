package gcp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

const requestTimeout = 20 * time.Second

// statusError is a reply other than 200, with what Google's error format says of it.
type statusError struct {
	status          int
	reason, message string
}

func (e *statusError) Error() string {
	text := fmt.Sprintf("Google answered %d %s", e.status, http.StatusText(e.status))
	if e.reason != "" {
		text += fmt.Sprintf(": %.60q, %.300q", e.reason, e.message)
	}
	return text
}

// isNotFound is true only for the API's own answer, not for a 404 of some proxy on the way.
func isNotFound(err error) bool {
	e, ok := errors.AsType[*statusError](err)
	return ok && e.status == http.StatusNotFound && e.reason == "notFound"
}

// isForbidden goes by the reason, since throttling is a 403 too.
func isForbidden(err error) bool {
	e, ok := errors.AsType[*statusError](err)
	return ok && e.reason == "forbidden"
}

// fetchJSON decodes a reply of at most limit bytes into the struct that into points to.
func fetchJSON[T any](client *http.Client, request *http.Request, limit int, into *T) (http.Header, error) {
	response, body, err := cloud.Fetch(client, request, limit)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return nil, fmt.Errorf("%s: %w", request.URL.Host, failure.Err) // without a query that names 100 instances
	}
	switch {
	case err != nil:
		return nil, err
	case response.StatusCode != http.StatusOK:
		// A gateway's error may echo the request.
		if token, ok := strings.CutPrefix(request.Header.Get("Authorization"), "Bearer "); ok {
			body = bytes.ReplaceAll(body, []byte(token), []byte("[token]"))
		}
		return nil, parseError(response.StatusCode, body)
	case !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")):
		return nil, errors.New("the reply is not a JSON object")
	}
	if err := json.Unmarshal(body, into); err != nil {
		return nil, fmt.Errorf("the reply is malformed: %w", err)
	}
	return response.Header, nil
}

func parseError(status int, body []byte) *statusError {
	var reply struct {
		Error struct {
			Errors []struct{ Reason, Message string }
		}
	}
	if json.Unmarshal(body, &reply) != nil || len(reply.Error.Errors) == 0 {
		return &statusError{status: status}
	}
	first := reply.Error.Errors[0]
	return &statusError{status, first.Reason, first.Message}
}
