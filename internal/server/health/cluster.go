package health

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/server/host"
)

// probeNode is the name under which the server asks the API server.
const probeNode = "spirelet-doctor"

// Cluster is what the API server said. The zero value means that it was not asked.
type Cluster struct {
	// skew is how far this host's clock is ahead of the API server's, or zero if that is not known.
	skew  time.Duration
	asked bool
	// answer is to a dry run of a node's CSR.
	answer error
	// protection is nil unless the API server accepted that node's certificate.
	protection *protection
}

// AskCluster asks with certificates that it mints, so it needs no kubeconfig.
func (o Observer) AskCluster(ctx context.Context, f Facts) (c Cluster) {
	if f.policy == nil {
		return c
	}
	server := f.policy.Cluster.APIServer
	before := time.Now()
	if theirs, err := kubeapi.Clock(ctx, server); err == nil {
		// Their time is from some moment of the request, so a slow one must not count as skew.
		c.skew = (max(before.Sub(theirs), 0) + min(time.Since(theirs), 0)).Round(time.Second)
	}
	if f.signing == nil || f.CAIsAhead() || f.clusterCAErr != nil {
		return c
	}
	var clusterCA certset.Set
	var api *kubeapi.Client
	c.asked, c.answer = true, bounded(ctx, func(ctx context.Context) (err error) {
		if clusterCA, err = host.ClusterCA(o.Root, f.policy.Cluster.CAFile); err != nil {
			return err
		}
		certificate, err := o.Registry.Mint(ctx, identity.Node{Name: probeNode, Role: identity.KubeletClient})
		if err != nil {
			return err
		}
		request, err := kubeapi.DryRunServingCSR(probeNode)
		if err != nil {
			return err
		}
		if api, err = kubeapi.New(server, clusterCA.PEM(), &certificate); err != nil {
			return err
		}
		defer api.Close()
		return api.Do(ctx, request, nil)
	})
	if c.answer == nil || kubeapi.Code(c.answer) == http.StatusForbidden {
		c.protection = o.askProtection(ctx, server, clusterCA, api)
	}
	return c
}

// WithCluster adds an answer of AskCluster, which may be from an earlier look.
func (f Facts) WithCluster(c Cluster) Facts {
	f.cluster = c
	return f
}

// ClusterIsHealthy reports whether the API server's answers showed no fault.
func (f Facts) ClusterIsHealthy() bool {
	faulty := slices.ContainsFunc(f.Report().Checks, func(r diagnosis.Result) bool {
		return r.Verdict != diagnosis.OK && slices.Contains([]string{"admission-policy", "sync", "deny-list", "token-lifetime", "node-restriction"}, r.Code)
	})
	return !faulty && f.cluster.skew.Abs() <= maxSkew
}
