package aws

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync/atomic"

	sdk "github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/smithy-go/logging"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// maxEC2Reply leaves each instance of a batch 160 KiB, for hundreds of pod addresses.
const maxEC2Reply = 32 << 20

// site is how the server reaches one region of one account.
type site struct {
	place
	stsURL, ec2URL *url.URL
	client         *http.Client
	session        atomic.Pointer[session]
}

type session struct {
	config sdk.Config
	// checkedKey is the last access key that was found to be the account's.
	checkedKey string
}

// profile names the shared-config profile that, if it exists, is used for this account.
func (s *site) profile() string { return "spirelet-" + s.account }

// connect returns a client whose credentials are the account's. With another
// account's, EC2 would list none of the instances, as if all were long gone.
func (s *site) connect(ctx context.Context) (*ec2.Client, error) {
	current := s.session.Load()
	if current == nil {
		loaded, err := s.loadConfig(ctx)
		if err != nil {
			return nil, fmt.Errorf("reading the server's AWS configuration: %w", err)
		}
		current = &session{config: loaded}
	}
	keys, err := current.config.Credentials.Retrieve(ctx)
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("finding the server's AWS credentials: %w", brief(err)),
			"give the server's host an instance profile, or set AWS_* variables in /etc/spirelet/server.env")
	}
	fixed := current.config.Copy()
	fixed.Credentials = sdk.CredentialsProviderFunc(func(context.Context) (sdk.Credentials, error) { return keys, nil })
	if keys.AccessKeyID != current.checkedKey {
		if err := s.checkAccount(ctx, fixed); err != nil {
			return nil, err
		}
		s.session.Store(&session{current.config, keys.AccessKeyID})
	}
	return ec2.NewFromConfig(fixed, func(o *ec2.Options) {
		o.BaseEndpoint = new(s.ec2URL.String())
		o.HTTPClient = checkedClient{s.client, maxEC2Reply, "DescribeInstancesResponse"}
	}), nil
}

func (s *site) loadConfig(ctx context.Context) (sdk.Config, error) {
	load := func(profile string) (sdk.Config, error) {
		return config.LoadDefaultConfig(ctx,
			config.WithSharedConfigProfile(profile),
			config.WithRegion(s.region),
			config.WithHTTPClient(cloud.BoundedClient{Client: s.client, Limit: maxSTSReply}),
			config.WithLogger(logging.Nop{}))
	}
	loaded, err := load(s.profile())
	if missing, ok := errors.AsType[config.SharedConfigProfileNotExistError](err); ok && missing.Profile == s.profile() {
		return load("")
	}
	return loaded, err
}

func (s *site) checkAccount(ctx context.Context, config sdk.Config) error {
	self, err := sts.NewFromConfig(config, func(o *sts.Options) {
		o.BaseEndpoint = new(s.stsURL.String())
		o.HTTPClient = checkedClient{s.client, maxSTSReply, "GetCallerIdentityResponse"}
	}).GetCallerIdentity(ctx, nil)
	if err != nil {
		return fmt.Errorf("asking STS whose the server's credentials are: %w", brief(err))
	}
	if account := sdk.ToString(self.Account); account != s.account {
		return hint.Wrap(fmt.Errorf("the server's AWS credentials belong to account %.20q, not to %s", account, s.account),
			"add a profile %s, with a role in that account, to the server's AWS config file", s.profile())
	}
	return nil
}
