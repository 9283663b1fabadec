package attestor

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spiffe/spire-plugin-sdk/pluginsdk"
	identityv1 "github.com/spiffe/spire-plugin-sdk/proto/spire/hostservice/server/identityprovider/v1"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/server/health"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/metricsserver"
)

const (
	checkInterval   = 20 * time.Second
	recheckInterval = 5 * time.Second
	// The API server is asked less often.
	clusterInterval        = 5 * time.Minute
	clusterRecheckInterval = time.Minute
	spireCallTimeout       = 15 * time.Second
)

var errPolicyFile = errors.New("the file is broken")

// healthState is what the last checks found.
type healthState struct {
	report                                  atomic.Pointer[diagnosis.Report]
	datastoreDown, writesFail, needsRestart atomic.Bool
}

func (h *healthState) current() diagnosis.Report {
	if report := h.report.Load(); report != nil {
		return *report
	}
	return health.Unchecked()
}

// BrokerHostServices implements pluginsdk.NeedsHostServices.
func (a *attestor) BrokerHostServices(broker pluginsdk.ServiceBroker) error {
	if !broker.BrokerClient(&a.spireIdentity) {
		return errors.New("SPIRE offers no IdentityProvider")
	}
	return nil
}

// watchHealth makes the checks of `doctor` for the metrics, and repairs what a clock that was ahead leaves behind.
func (a *attestor) watchHealth(ctx context.Context) {
	if a.awaitRepair(ctx) != nil {
		return
	}
	settings, err := host.Load(a.root)
	if err != nil {
		a.log.Warn("the checks assume an existing SPIRE, and replace no CA", "reason", err.Error())
		settings.ExistingSPIRE = true
	}
	observer := health.Observer{Root: a.root, Settings: settings, Registry: a.registry}
	renewals := retry.Backoff{First: time.Minute, Max: time.Hour}
	var cluster health.Cluster
	var nextAsk, nextRenewal time.Time
	for {
		facts := a.observe(ctx, observer)
		if facts.MayRenewCA() && time.Now().After(nextRenewal) {
			nextRenewal = time.Now().Add(renewals.NextBackOff())
			a.renewCA(ctx)
			facts = a.observe(ctx, observer)
		}
		// Until a node attests, the API server may not trust the root yet, and has nothing to guard.
		if time.Now().After(nextAsk) && a.activity.AnyAttested() {
			cluster = observer.AskCluster(ctx, facts)
			if nextAsk = time.Now().Add(clusterRecheckInterval); facts.WithCluster(cluster).ClusterIsHealthy() {
				nextAsk = time.Now().Add(clusterInterval)
			}
		}
		if ctx.Err() != nil {
			return
		}
		pause := checkInterval
		if !a.publish(facts.WithCluster(cluster).Report()) {
			pause = recheckInterval
		}
		if !retry.Sleep(ctx, pause) {
			return
		}
	}
}

func (a *attestor) observe(ctx context.Context, observer health.Observer) health.Facts {
	if err := host.PublishServingChain(a.root, a.servingChain(ctx)); err != nil {
		a.log.Warn("SPIRE's own certificate is not checked", "reason", err.Error())
	}
	var fileErr error
	if !a.policy.FileIsValid() {
		fileErr = errPolicyFile // the Keeper has logged why
	}
	facts := observer.Host(ctx, a.policy.Current(), fileErr)
	a.health.datastoreDown.Store(!facts.DatastoreUp())
	a.health.writesFail.Store(facts.WritesFail())
	a.health.needsRestart.Store(facts.NeedsRestart())
	return facts
}

// servingChain returns nothing if SPIRE does not say, as while its datastore is down.
func (a *attestor) servingChain(ctx context.Context) (chain certset.Set) {
	ctx, cancel := context.WithTimeout(ctx, spireCallTimeout)
	defer cancel()
	response, _ := a.spireIdentity.FetchX509Identity(ctx, &identityv1.FetchX509IdentityRequest{})
	for _, der := range response.GetIdentity().GetCertChain() {
		if certificate, err := x509.ParseCertificate(der); err == nil {
			chain = append(chain, certificate)
		}
	}
	return chain
}

func (a *attestor) renewCA(ctx context.Context) {
	if err := a.registry.RenewCA(ctx); err != nil {
		a.log.Error("the signing CA is not valid yet, and could not be replaced", "reason", err.Error())
		return
	}
	a.log.Warn("replaced a signing CA that was not valid yet, since the kernel says that the clock is synchronised")
}

// publish logs each check that begins or ceases to fail, and returns the report's OK.
func (a *attestor) publish(report diagnosis.Report) bool {
	for i, before := range a.health.current().Checks {
		switch now := report.Checks[i]; {
		case now.Verdict == diagnosis.Failed && before.Verdict != diagnosis.Failed:
			a.log.Error("a check fails", "check", now.Code, "reason", now.Message, "hint", now.Remedy)
		case now.Verdict != diagnosis.Failed && before.Verdict == diagnosis.Failed:
			a.log.Info("a check no longer fails", "check", now.Code)
		}
	}
	a.health.report.Store(&report)
	return report.OK
}

// confirmWrites fails an attestation that SPIRE could not store. SPIRE stores the agent after the
// plugin has finished, and does not tell it of a failure, so that would be logged and counted as granted.
func (a *attestor) confirmWrites(ctx context.Context) error {
	if !a.health.writesFail.Load() && !health.DiskIsFull(a.root) {
		return nil
	}
	if err := a.registry.TryWrite(ctx); err != nil {
		return fmt.Errorf("the datastore takes no writes: %w", err)
	}
	return nil
}

var checkDesc = prometheus.NewDesc(metricsPrefix+"check", "1 for the present verdict of each check of `spirelet-server doctor`, and 0 for the others.", []string{"check", "verdict"}, nil)

func (a *attestor) checkMetrics(out chan<- prometheus.Metric) {
	for _, result := range a.health.current().Checks {
		for _, verdict := range diagnosis.Verdicts() {
			out <- prometheus.MustNewConstMetric(checkDesc, prometheus.GaugeValue, metricsserver.OneIf(verdict == result.Verdict), result.Code, string(verdict))
		}
	}
}
