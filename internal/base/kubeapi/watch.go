package kubeapi

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// WatchTime is how long one watch lasts at most.
const WatchTime = 5 * time.Minute

// Watch calls changed with each object of a collection that the query selects: first as they
// are, then whenever one is added or changed. It returns nil when the API server ends the watch.
func Watch[T any](ctx context.Context, c *Client, path string, query url.Values, changed func(T) error) error {
	ctx, cancel := context.WithTimeout(ctx, WatchTime+requestTimeout)
	defer cancel()
	path += "?watch=true&timeoutSeconds=" + strconv.Itoa(int(WatchTime.Seconds())) + "&" + query.Encode()
	unanswered := time.AfterFunc(requestTimeout, cancel)
	response, err := c.send(ctx, Request{Method: http.MethodGet, Path: path})
	unanswered.Stop()
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		status := &StatusError{Message: http.StatusText(response.StatusCode)}
		_ = json.NewDecoder(io.LimitReader(response.Body, maxResponse)).Decode(status) // a load balancer's error page is not a Status object
		status.Code = response.StatusCode
		return status
	}
	events := bufio.NewScanner(response.Body)
	events.Buffer(nil, maxEvent)
	for events.Scan() {
		if err := deliver(events.Bytes(), changed); err != nil {
			return err
		}
	}
	return events.Err()
}

// maxEvent holds any object that etcd stores by default, even if JSON takes six bytes for each of its own.
const maxEvent = 10 << 20

func deliver[T any](line []byte, changed func(T) error) error {
	var event struct {
		Type   string          `json:"type"`
		Object json.RawMessage `json:"object"`
	}
	if err := json.Unmarshal(line, &event); err != nil {
		return err
	}
	switch event.Type {
	case "ADDED", "MODIFIED":
		var object T
		if err := json.Unmarshal(event.Object, &object); err != nil {
			return err
		}
		return changed(object)
	case "ERROR":
		status := new(StatusError)
		return errors.Join(json.Unmarshal(event.Object, status), status)
	}
	return nil
}
