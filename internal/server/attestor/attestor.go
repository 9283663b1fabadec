// Package attestor is the two plugins that run inside the SPIRE server: the
// NodeAttestor, which admits machines, and the CredentialComposer, which gives
// their certificates Kubernetes subjects.
package attestor

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/spire-plugin-sdk/pluginmain"
	composerv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/credentialcomposer/v1"
	attestorv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/plugin/server/nodeattestor/v1"
	configv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/service/common/config/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/ekcert"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
	"github.com/spirelet/spirelet/internal/server/verify/tpm"
	"github.com/spirelet/spirelet/pkg/attest"
)

// ServeComposer serves the CredentialComposer until SPIRE ends it. It needs the
// clouds only to refuse the policies that the attestor refuses.
func ServeComposer(root layout.Root, clouds *instance.Clouds) error {
	lock, err := holdComposerLock(root)
	if err != nil {
		return err
	}
	defer lock.Close()
	c := &composer{root: root, named: newNamedIdentities(root, func(p *policy.Policy) error { return clouds.Check(p.Cloud) })}
	pluginmain.Serve(composerv1.CredentialComposerPluginServer(c), configv1.ConfigServiceServer(c))
	return nil
}

// ServeAttestor serves the NodeAttestor until SPIRE ends it. An empty
// metricsAddress serves no metrics.
func ServeAttestor(root layout.Root, clouds *instance.Clouds, metricsAddress string) {
	ctx, stop := context.WithCancel(context.Background())
	var background sync.WaitGroup
	verifiers := map[string]verify.Verifier{}
	a := newAttestor(root, verifiers, metricsAddress)
	verifiers[tpm.Kind] = tpm.Verifier{
		WantsEventLog:      func() bool { return true }, // so that Secure Boot is known before a profile asks for it
		WantsEKCertificate: a.wantsEKCertificate,
	}
	a.clouds, clouds.Enrolled = clouds, func(kind string) ([]cloud.ID, error) { return a.enrolledInstances(ctx, kind) }
	for _, kind := range clouds.Kinds() {
		verifiers[kind] = instance.Verifier{Kind: kind, Cloud: func() (*instance.Cloud, error) { return a.cloud(a.policy.current(), kind) }}
	}
	a.spawn = func(task func(context.Context)) { background.Go(func() { task(ctx) }) }
	pluginmain.Serve(attestorv1.NodeAttestorPluginServer(a), configv1.ConfigServiceServer(a))
	stop()
	background.Wait()
}

type attestor struct {
	attestorv1.UnimplementedNodeAttestorServer
	configv1.UnimplementedConfigServer

	root             layout.Root
	verifiers        map[string]verify.Verifier
	clouds           *instance.Clouds
	metricsAddress   string
	ekCAs            ekcert.Source
	knownLogs        knownLogs
	gate             *gate
	lines            map[attest.Purpose]*pacer
	lookups, logging turnstile
	metrics          metrics
	spawn            func(func(context.Context))
	// repaired is closed once the datastore lacks nothing that this server has seen in it.
	repaired    chan struct{}
	datastoreUp atomic.Bool

	// SPIRE has these set before it takes any caller.
	log      hclog.Logger
	domain   spiffeid.TrustDomain
	policy   *livePolicy
	registry *registry.Registry
	activity *activity.Log
}

func newAttestor(root layout.Root, verifiers map[string]verify.Verifier, metricsAddress string) *attestor {
	return &attestor{
		root:           root,
		verifiers:      verifiers,
		metricsAddress: metricsAddress,
		gate:           newGate(maxUnproven),
		lines:          newLines(),
		lookups:        newTurnstile(maxLookups),
		logging:        newTurnstile(maxUnlogged),
		metrics:        newMetrics(),
		repaired:       make(chan struct{}),
	}
}

// SetLogger implements pluginsdk.NeedsLogger. SPIRE discards a plugin's other output.
func (a *attestor) SetLogger(log hclog.Logger) { a.log = log }

func (a *attestor) Configure(_ context.Context, request *configv1.ConfigureRequest) (*configv1.ConfigureResponse, error) {
	if a.registry == nil {
		if err := a.start(request.GetCoreConfiguration().GetTrustDomain()); err != nil {
			return nil, status.Error(codes.InvalidArgument, err.Error())
		}
	}
	return &configv1.ConfigureResponse{}, nil
}

func (a *attestor) start(trustDomain string) (err error) {
	if a.domain, err = spiffeid.TrustDomainFromString(trustDomain); err != nil {
		return err
	}
	if a.policy, err = openPolicy(a.root, a.log, func(p *policy.Policy) error { return a.clouds.Check(p.Cloud) }); err != nil {
		return err
	}
	if a.registry, err = registry.OpenFromPlugin(a.root, a.domain); err != nil {
		return err
	}
	records, err := activity.Read(a.root)
	newer := errors.Is(err, versioned.ErrNewer)
	if newer {
		a.log.Error("attestations will not be stored", "reason", err.Error())
	} else if err != nil {
		a.log.Warn("earlier attestations are forgotten", "reason", err.Error())
	}
	a.activity = activity.NewLog(a.root, records)

	a.spawn(a.watchDatastore)
	a.spawn(a.supervise)
	a.spawn(a.policy.watch)
	a.spawn(a.pruneGone)
	if !newer {
		a.spawn(func(ctx context.Context) {
			a.activity.Run(ctx, func(err error) { a.log.Warn("recent attestations were not stored", "reason", err.Error()) })
		})
	}
	if a.metricsAddress != "" {
		a.spawn(a.serveMetrics)
	}
	return nil
}
