package gcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync/atomic"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/auth/credentials"

	"github.com/spirelet/spirelet/internal/base/hint"
)

// login holds the server's own credentials. They are looked for at first use,
// and again after a failure, so a replaced key file needs no restart.
type login struct {
	client   *http.Client
	universe string
	found    atomic.Pointer[auth.Credentials]
}

func (l *login) token(ctx context.Context) (string, error) {
	found, err := l.credentials(ctx)
	if err != nil {
		return "", hint.Wrap(fmt.Errorf("finding the server's Google credentials: %w", err),
			"attach a service account to the server's VM, or set GOOGLE_APPLICATION_CREDENTIALS in the server's environment file")
	}
	token, err := found.Token(ctx)
	if err == nil && token.Value == "" {
		err = errors.New("the reply holds no access token")
	}
	if err != nil {
		l.forget()
		return "", fmt.Errorf("signing in to Google: %w", withoutBody(err))
	}
	return token.Value, nil
}

func (l *login) forget() { l.found.Store(nil) }

func (l *login) credentials(ctx context.Context) (*auth.Credentials, error) {
	if found := l.found.Load(); found != nil {
		return found, nil
	}
	// This turns to the metadata server only if no file is named or in its usual
	// place. A named file that cannot be read is an error.
	found, err := credentials.DetectDefault(&credentials.DetectOptions{
		// Federated and impersonated credentials need this scope; IAM limits what it allows.
		Scopes: []string{"https://www.googleapis.com/auth/cloud-platform"},
		Client: l.client,
		Logger: slog.New(slog.DiscardHandler), // its debug log holds tokens
	})
	if err != nil {
		return nil, err
	}
	universe, err := found.UniverseDomain(ctx)
	if err != nil {
		return nil, err
	}
	if universe != l.universe {
		return nil, fmt.Errorf("they are for the universe %q, and the policy's partition is %q", universe, l.universe)
	}
	l.found.Store(found)
	return found, nil
}

// withoutBody drops the reply that the SDK quotes whole: up to 1 MB, which may echo the signed request.
func withoutBody(err error) error {
	failure, ok := errors.AsType[*auth.Error](err)
	if !ok || failure.Response == nil {
		return err
	}
	status := &statusError{status: failure.Response.StatusCode}
	var reply struct{ Error string }
	if json.Unmarshal(failure.Body, &reply) != nil || reply.Error == "" {
		return status
	}
	return fmt.Errorf("%w: %.30q", status, reply.Error)
}
