// Package aws verifies the proofs of EC2 instances through STS, and describes
// instances through the EC2 API.
package aws

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/awswire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

type provider struct {
	sites map[place]*site
}

// place is one region of one account.
type place struct{ account, region string }

// New returns the provider. It makes no request, and looks for no credentials yet.
func New(config cloud.Config) (cloud.Provider, error) {
	if config.Client == nil {
		return nil, errors.New("aws: no HTTP client was given")
	}
	p := &provider{sites: map[place]*site{}}
	for _, scope := range config.Scopes {
		s, err := newSite(place{scope.Account, scope.Region}, config)
		if err != nil {
			return nil, fmt.Errorf("aws account %q in region %q: %w", scope.Account, scope.Region, err)
		}
		p.sites[s.place] = s
	}
	return p, nil
}

func newSite(at place, config cloud.Config) (*site, error) {
	if err := awswire.CheckPlace(at.account, at.region); err != nil {
		return nil, err
	}
	if is, set := awswire.Partition(at.region), cmp.Or(config.Partition, "aws"); is != set {
		return nil, fmt.Errorf("the region is in partition %s, but the partition is set to %q", is, set)
	}
	stsURL, stsErr := endpoint(config.ProofEndpoint, "sts", at.region)
	ec2URL, ec2Err := endpoint(config.APIEndpoint, "ec2", at.region)
	return &site{place: at, stsURL: stsURL, ec2URL: ec2URL, client: config.Client}, cmp.Or(stsErr, ec2Err)
}

func endpoint(setting, service, region string) (*url.URL, error) {
	text := cmp.Or(strings.ReplaceAll(setting, "{region}", region), "https://"+awswire.Host(service, region))
	parsed, err := url.Parse(text)
	// The node signs the path "/".
	if err != nil || parsed.Host == "" || strings.TrimSuffix(text, "/") != "https://"+parsed.Host {
		return nil, fmt.Errorf("the endpoint %q is not of the form https://HOST[:PORT]", setting)
	}
	return parsed, nil
}

// Limits allow for EC2's 200 values in a filter, and for its refill of 20
// calls a second: with the SDK's three attempts, Describe uses 3 at most.
// STS takes 600 calls a second.
func (*provider) Limits() cloud.Limits {
	return cloud.Limits{Batch: 200, Interval: time.Second, ProofInterval: time.Second / 150}
}

// ParseID takes ACCOUNT/REGION/INSTANCE-ID, or a bare instance ID if all pools are in one account and region.
func (p *provider) ParseID(_ context.Context, text string) (cloud.ID, error) {
	instance := split(cloud.ID(text))
	if !strings.Contains(text, "/") && len(p.sites) == 1 {
		for only := range p.sites {
			instance = awswire.Evidence{Account: only.account, Region: only.region, Instance: text}
		}
	}
	if instance == (awswire.Evidence{}) {
		return "", &attest.Refusal{
			Code:    wire.CodeBadEvidence,
			Message: fmt.Sprintf("%.80q does not name the account and region of an instance", text),
			Hint:    "write ACCOUNT/REGION/INSTANCE-ID, as `spirelet identity` prints it on the machine",
		}
	}
	if _, err := p.siteOf(instance); err != nil {
		return "", err
	}
	return cloud.ID(instance.String()), nil
}

// split returns the zero value unless id has three parts.
func split(id cloud.ID) awswire.Evidence {
	parts := strings.Split(string(id), "/")
	if len(parts) != 3 {
		return awswire.Evidence{}
	}
	return awswire.Evidence{Account: parts[0], Region: parts[1], Instance: parts[2]}
}

// siteOf refuses an instance that is ill-formed or outside every scope.
func (p *provider) siteOf(instance awswire.Evidence) (*site, error) {
	if err := instance.Check(); err != nil {
		return nil, &attest.Refusal{Code: wire.CodeBadEvidence, Message: err.Error()}
	}
	s, ok := p.sites[place{instance.Account, instance.Region}]
	if !ok {
		return nil, &attest.Refusal{
			Code:    wire.CodeNoPool,
			Message: fmt.Sprintf("no pool is in AWS account %s, region %s", instance.Account, instance.Region),
			Hint:    "if this VM should be a node, add a pool under `pools:` in the server's policy",
		}
	}
	return s, nil
}
