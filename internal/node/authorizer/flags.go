package authorizer

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/node/process"
)

// The API server's flags that choose its authorizers.
const (
	configFlag          = "authorization-config"
	modeFlag            = "authorization-mode"
	webhookFileFlag     = "authorization-webhook-config-file"
	webhookVersionFlag  = "authorization-webhook-version"
	authorizedTTLFlag   = "authorization-webhook-cache-authorized-ttl"
	unauthorizedTTLFlag = "authorization-webhook-cache-unauthorized-ttl"
)

// policyFileFlag names ABAC's rules. An authorization file has no field for them.
const policyFileFlag = "authorization-policy-file"

// authorizationFlags returns just those of an API server's arguments, in a fixed order.
func authorizationFlags(args []string) (flags []string) {
	for _, name := range []string{configFlag, modeFlag, webhookFileFlag, webhookVersionFlag, authorizedTTLFlag, unauthorizedTTLFlag} {
		for _, value := range process.FlagValues(args, name) {
			flags = append(flags, "--"+name+"="+value)
		}
	}
	return flags
}

// translate returns the authorizers that an API server without --authorization-config builds from its flags.
func translate(flags []string) (site chain, err error) {
	var modes []string
	for _, list := range process.FlagValues(flags, modeFlag) { // each use of the flag adds to the list
		if list != "" {
			modes = append(modes, strings.Split(list, ",")...)
		}
	}
	// It is the default. The API server turns anonymous requests off for this flag, but not for the same in a file.
	if len(modes) == 0 || slices.Contains(modes, "AlwaysAllow") {
		return nil, errors.New("in an authorization file, the mode AlwaysAllow would give anonymous callers every right: change to Node,RBAC first")
	}
	for _, mode := range modes {
		next := builtIn(mode)
		if mode == webhookType {
			next.Name = "default"
			if next.Webhook, err = translateWebhook(flags); err != nil {
				return nil, err
			}
		}
		site = append(site, next)
	}
	return site, site.check()
}

func translateWebhook(flags []string) (*webhook, error) {
	file, _ := process.Flag(flags, webhookFileFlag)
	if file == "" {
		return nil, fmt.Errorf("the mode Webhook needs --%s", webhookFileFlag)
	}
	version, _ := process.Flag(flags, webhookVersionFlag)
	authorized, authorizedErr := translateTTL(flags, authorizedTTLFlag, 5*time.Minute)
	unauthorized, unauthorizedErr := translateTTL(flags, unauthorizedTTLFlag, 30*time.Second)
	return &webhook{
		Timeout: maxTimeout.String(), AuthorizedTTL: authorized, UnauthorizedTTL: unauthorized,
		ReviewVersion: cmp.Or(version, "v1beta1"), FailurePolicy: "NoOpinion", Connection: kubeconfigAt(absolute(file)),
	}, errors.Join(authorizedErr, unauthorizedErr)
}

// translateTTL gives 1ns for a flag of 0, which turns the cache off. In the file, 0 means the
// default, and Kubernetes before 1.34 has no field for it.
func translateTTL(flags []string, name string, ttl time.Duration) (_ string, err error) {
	if value, set := process.Flag(flags, name); set {
		if ttl, err = time.ParseDuration(value); err != nil {
			return "", fmt.Errorf("--%s: %w", name, err)
		}
	}
	return max(ttl, time.Nanosecond).String(), nil
}

// absolute resolves a path as the API server does, which runs in "/".
func absolute(path string) string { return filepath.Join("/", path) }
