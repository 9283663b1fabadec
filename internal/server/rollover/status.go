package rollover

import (
	"context"
	"crypto/x509"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/host"
)

// Step is how far a replacement has come. docs/how-to/replace-ca.md explains each.
type Step string

const (
	idle       Step = "idle"
	added      Step = "added"
	activating Step = "activating"
	activated  Step = "activated"
	retiring   Step = "retiring"
)

// Status is the output of `ca status`. Its JSON is stable.
type Status struct {
	Root      Progress `json:"root"`
	ClusterCA Progress `json:"clusterCA"`
}

// Progress is the state of one replacement.
type Progress struct {
	Step Step `json:"step"`
	// Active is what signs. During a replacement, New or Old is the other one.
	Active []CA `json:"active"`
	New    []CA `json:"new,omitempty"`
	Old    []CA `json:"old,omitempty"`
	// Next is the command to run, and NotReady is what it would wait for.
	Next     string     `json:"next,omitempty"`
	NotReady []NotReady `json:"laggards"`
}

// CA describes a certificate.
type CA struct {
	Hash     identity.Digest `json:"hash"`
	Subject  string          `json:"subject"`
	NotAfter time.Time       `json:"notAfter"`
}

func describe(set ...*x509.Certificate) (cas []CA) {
	for _, cert := range set {
		if cert != nil {
			cas = append(cas, CA{identity.CertDigest(cert), cert.Subject.String(), cert.NotAfter})
		}
	}
	return cas
}

// Status needs SPIRE and the cluster only while a replacement is under way.
func (r *Rollover) Status(ctx context.Context) (s Status, err error) {
	if s.Root, err = r.rootProgress(ctx); err != nil {
		return s, err
	}
	s.ClusterCA, err = r.clusterCAProgress(ctx)
	return s, err
}

func (r *Rollover) rootProgress(ctx context.Context) (Progress, error) {
	roots, err := host.ReadRoots(r.root)
	if err != nil {
		return Progress{}, err
	}
	p := Progress{Active: describe(roots.Active), New: describe(roots.Next), Old: describe(roots.Old), NotReady: []NotReady{}}
	if p.Step, err = r.rootStep(ctx, roots); err != nil {
		return p, err
	}
	switch p.Step {
	case added:
		return r.withNext(ctx, p, activateRoot, r.checkNewRootTrusted(roots))
	case activating:
		p.Next = activateRoot
	case activated:
		return r.withNext(ctx, p, retireRoot, checkOldRootUnused(roots.Old))
	case retiring:
		return r.withNext(ctx, p, retireRoot, checkOldRootUntrusted(roots))
	case idle:
	}
	return p, nil
}

func (r *Rollover) clusterCAProgress(ctx context.Context) (Progress, error) {
	named, err := certset.ReadSmall(r.cluster.CAFile)
	if err != nil {
		return Progress{}, err
	}
	p := Progress{Step: idle, Active: describe(named...), NotReady: []NotReady{}}
	change, err := host.ReadCAChange(r.root)
	switch {
	case change == nil:
		return p, err
	case change.Retiring:
		p.Step, p.Old = retiring, describe(change.Old...)
		return r.withNext(ctx, p, retireClusterCA, checkOldCAUntrusted(*change))
	case named.HasAny(change.New.Digests()...):
		p.Step, p.Old = activated, describe(change.Old...)
		return r.withNext(ctx, p, retireClusterCA, r.checkOldCAUnused(*change))
	}
	p.Step, p.New = added, describe(change.New...)
	return r.withNext(ctx, p, readyClusterCA, checkNewCATrusted(*change))
}

func (r *Rollover) withNext(ctx context.Context, p Progress, next string, check check) (Progress, error) {
	notReady, err := r.runCheck(ctx, check)
	p.Next, p.NotReady = next, append(p.NotReady, notReady...)
	return p, err
}
