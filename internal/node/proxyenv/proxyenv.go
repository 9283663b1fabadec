// Package proxyenv gives join, the daemon, the agent and doctor one route to each peer,
// whichever proxy variables their shell or unit has: the SPIRE server is reached
// directly, and the API server as the kubelet reaches it.
package proxyenv

import (
	"context"
	"errors"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
)

// variables are those by which Go chooses a proxy for HTTPS.
var variables = []string{"HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"}

// Direct returns the environment without the proxy variables.
func Direct(environment []string) []string {
	return slices.DeleteFunc(slices.Clone(environment), func(assignment string) bool {
		name, _, _ := strings.Cut(assignment, "=")
		return slices.Contains(variables, name)
	})
}

// FollowKubelet gives a process that systemd has started the variables that the kubelet's own unit
// sets. Call it before the first request, since Go reads them once.
func FollowKubelet(root layout.Root) error { return follow(root, os.Environ()) }

// FollowKubeletFromShell is FollowKubelet for a command. If systemd does not answer, the shell's variables stay.
func FollowKubeletFromShell(ctx context.Context, root layout.Root) error {
	if root == "" { // a test's root has no systemd
		if defaults, err := systemd.DefaultEnvironment(ctx); err == nil {
			return follow(root, defaults)
		}
	}
	return FollowKubelet(root)
}

func follow(root layout.Root, defaults []string) (err error) {
	values := map[string]string{}
	for _, assignment := range defaults {
		name, value, _ := strings.Cut(assignment, "=")
		values[name] = value
	}
	kubelet, _ := systemd.ReadService(root, layout.KubeletUnit, nil) // a unit that cannot be read adds nothing
	for _, name := range variables {
		if own, set := kubelet.Environment[name]; set {
			values[name] = strings.ReplaceAll(own.Value, "%%", "%")
		}
		if values[name] == "" {
			err = errors.Join(err, os.Unsetenv(name))
		} else {
			err = errors.Join(err, os.Setenv(name, values[name]))
		}
	}
	return err
}

// Bypassed returns a clause for the hint of a direct connection that failed, or "" if no proxy is set.
func Bypassed() string {
	for _, name := range variables[:2] {
		if value := os.Getenv(name); value != "" {
			if !strings.Contains(value, "://") {
				value = "http://" + value
			}
			// Only the host, since the URL may hold a password.
			if proxy, err := url.Parse(value); err == nil {
				return "; spirelet connects to it directly, and not through the proxy " + proxy.Host + " of " + name
			}
		}
	}
	return ""
}
