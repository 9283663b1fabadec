// Package gcp verifies Compute Engine's identity tokens, and describes instances from its API.
package gcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/gcpwire"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	publicUniverse = "googleapis.com"
	publicKeysURL  = "https://www.googleapis.com/oauth2/v3/certs"

	groupPrefix   = "instance-group/"
	accountPrefix = "service-account/"
)

// nameForm is that of the names of instances and groups.
var nameForm = regexp.MustCompile(`^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$`)

type provider struct {
	scopes    []cloud.Scope
	keys      *keyCache
	compute   *compute
	groups    groupCache
	newcomers newcomers
}

// New returns the provider for Compute Engine. It makes no request.
func New(config cloud.Config) (cloud.Provider, error) {
	if config.Client == nil {
		return nil, errors.New("gcp: no HTTP client was given")
	}
	universe := cmp.Or(config.Partition, publicUniverse)
	if !strings.Contains(universe, ".") || strings.ContainsAny(universe, "/:@?#") {
		return nil, fmt.Errorf("gcp: the partition %q is not a universe domain, such as %s", universe, publicUniverse)
	}
	// Projects of the same name may exist in two universes, so one's keys must not vouch for the other.
	if universe != publicUniverse && config.ProofEndpoint == "" {
		return nil, hint.Wrap(fmt.Errorf("gcp: the signing keys of the universe %s are not known", universe),
			"set proofEndpoint to the URL of its JSON Web Key Set")
	}
	apiURL := strings.TrimSuffix(cmp.Or(config.APIEndpoint, "https://compute."+universe), "/")
	keysURL := cmp.Or(config.ProofEndpoint, publicKeysURL)
	for _, endpoint := range []string{apiURL, keysURL} {
		if u, err := url.Parse(endpoint); err != nil || u.Scheme != "https" || u.Host == "" {
			return nil, fmt.Errorf("gcp: the endpoint %q is not an https URL", endpoint)
		}
	}
	for _, scope := range config.Scopes {
		if !gcpwire.IsProject(scope.Account) {
			return nil, hint.Wrap(fmt.Errorf("gcp: %q is not a project ID", scope.Account), "name the project by its ID, not by its number or title")
		}
		if name, ok := strings.CutPrefix(scope.MemberOf, groupPrefix); ok && !nameForm.MatchString(name) {
			return nil, fmt.Errorf("gcp: %q is not the name of an instance group", name)
		}
	}
	return &provider{
		scopes:    config.Scopes,
		keys:      newKeyCache(config.Client, keysURL),
		compute:   newCompute(config.Client, strings.TrimSuffix(apiURL, "/compute/v1"), universe),
		groups:    groupCache{byPath: map[string]*group{}},
		newcomers: newcomers{byID: map[gcpwire.Instance]newcomer{}},
	}, nil
}

// Limits count two requests for each of a region's zones and one for a group.
// When a batch needs more, compute's own limiters hold the rate.
func (*provider) Limits() cloud.Limits {
	return cloud.Limits{Batch: 100, Interval: 1200 * time.Millisecond}
}

// ParseID takes PROJECT/ZONE/NUMBER, or asks the API which instance now has
// the provider ID gce://PROJECT/ZONE/NAME.
func (p *provider) ParseID(ctx context.Context, text string) (cloud.ID, error) {
	instance, err := gcpwire.Parse(strings.TrimPrefix(text, "gce://"))
	if err == nil {
		return cloud.ID(instance.String()), nil
	}
	name, at := instance.Number, placeOf(instance)
	if !gcpwire.IsProject(at.project) || !gcpwire.IsZone(at.zone) || !nameForm.MatchString(name) {
		return "", hint.Wrap(err, "name a Compute Engine instance as PROJECT/ZONE/INSTANCE-ID or PROJECT/ZONE/NAME")
	}
	if !p.inScope(at) {
		return "", errors.New(at.outsideScopes())
	}
	found, err := p.compute.get(ctx, at, name)
	if err != nil {
		return "", err
	}
	instance.Number = found.ID
	if err := instance.Check(); err != nil {
		return "", fmt.Errorf("the Compute Engine API's description of %s: %w", name, err)
	}
	return cloud.ID(instance.String()), nil
}

// place is one zone of one project.
type place struct{ project, zone string }

func placeOf(instance gcpwire.Instance) place { return place{instance.Project, instance.Zone} }

func (at place) region() string { return at.zone[:strings.LastIndexByte(at.zone, '-')] }

func (at place) in(scope cloud.Scope) bool {
	return scope.Account == at.project && scope.Region == at.region()
}

func (at place) outsideScopes() string {
	return fmt.Sprintf("no pool is in the project %s and the region %s", at.project, at.region())
}

func (p *provider) inScope(at place) bool { return slices.ContainsFunc(p.scopes, at.in) }
