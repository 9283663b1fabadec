//go:build lab

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/node/status"
)

var cp = lab.ControlPlane

func TestMain(m *testing.M) {
	// The hosts do not hear Ctrl-C, and a test that dies of it runs no cleanup.
	interrupt := make(chan os.Signal, 1)
	signal.Notify(interrupt, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-interrupt
		if l := openLab.Load(); l != nil {
			if err := l.Close(); err != nil {
				fmt.Fprintln(os.Stderr, err)
			}
		}
		os.Exit(1)
	}()
	m.Run()
}

var openLab atomic.Pointer[lab.Lab]

// newLab returns a lab with no hosts. It is removed when the test ends, after
// its journals have been shown if the test failed.
func newLab(t *testing.T) *lab.Lab {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("the lab needs root; run `make test`")
	}
	l, err := lab.New(t.Context(), lab.Options{
		Checkout:   "../..",
		Kubernetes: os.Getenv("SPIRELET_LAB_KUBERNETES"),
		Progress:   t.Output(),
	})
	must(t, err)
	openLab.Store(l)
	t.Cleanup(func() {
		defer openLab.Store(nil)
		if t.Failed() {
			ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
			defer cancel()
			lab.Dump(ctx, t.Output())
			if os.Getenv("SPIRELET_LAB_KEEP") != "" {
				must(t, l.Keep())
				return
			}
		}
		must(t, l.Close())
	})
	return l
}

// together runs subtests at once and waits for them. They spend their time
// waiting, so unlike t.Parallel it does not stop at the number of CPUs.
func together(t *testing.T, subtests map[string]func(*testing.T)) {
	var running sync.WaitGroup
	for name, subtest := range subtests {
		running.Go(func() { t.Run(name, subtest) })
	}
	running.Wait()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sh runs a script that must succeed, and returns its standard output.
func sh(t *testing.T, h lab.Host, script string) string {
	t.Helper()
	out, err := h.Shell(t.Context(), script)
	must(t, err)
	return out
}

// shFails runs a script that must fail, and print each of want.
func shFails(t *testing.T, h lab.Host, script string, want ...string) {
	t.Helper()
	out, err := h.Shell(t.Context(), "exec 2>&1\n"+script)
	if err == nil {
		t.Fatalf("%s$ %s\nsucceeded, and should have failed:\n%s", h, script, out)
	}
	must(t, holds(out, want...))
}

// holds returns an error unless text has each of want.
func holds(text string, want ...string) error {
	for _, part := range want {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is missing from:\n%s", part, text)
		}
	}
	return nil
}

func eventually(t *testing.T, timeout time.Duration, what string, check func(context.Context) error) {
	t.Helper()
	if err := lab.WaitFor(t.Context(), timeout, check); err != nil {
		t.Fatalf("waiting until %s: %v", what, err)
	}
}

// awaitExpiry returns when a certificate that ends at notAfter is no longer valid.
func awaitExpiry(t *testing.T, notAfter time.Time) {
	t.Helper()
	eventually(t, 5*time.Minute, "a certificate has expired", func(context.Context) error {
		if !time.Now().Truncate(time.Second).After(notAfter) {
			return fmt.Errorf("it lasts until %s", notAfter)
		}
		return nil
	})
}

// awaitHealthy waits until `spirelet status` says ready, and returns that status.
func awaitHealthy(t *testing.T, h lab.Host, timeout time.Duration) (current status.Status) {
	t.Helper()
	eventually(t, timeout, "spirelet on "+h.String()+" is ready", func(ctx context.Context) (err error) {
		if current, err = h.Status(ctx); err == nil && !current.Ready {
			err = fmt.Errorf("%+v", current.Problems)
		}
		return err
	})
	return current
}

func credential(t *testing.T, current status.Status, role identity.Role) status.Credential {
	t.Helper()
	for _, c := range current.Credentials {
		if c.Name == role {
			return c
		}
	}
	t.Fatalf("the status has no %s: %+v", role, current)
	return status.Credential{}
}

// awaitRotations waits until the host has installed n credentials of a role since a time.
func awaitRotations(t *testing.T, h lab.Host, role identity.Role, since time.Time, n int) {
	t.Helper()
	eventually(t, time.Duration(n+1)*time.Minute, fmt.Sprintf("%s has %d new %s certificates", h, n, role), func(ctx context.Context) error {
		installs, err := h.Installs(ctx, since)
		serials := map[string]bool{}
		for _, install := range installs {
			if install.Role == role {
				serials[install.Serial] = true
			}
		}
		if len(serials) < n {
			return errors.Join(err, fmt.Errorf("it has %d", len(serials)))
		}
		return err
	})
}
