package health

import (
	"context"
	"crypto/x509"
	"errors"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
)

const (
	// How often the API server is asked: by a healthy node, and by one with a fault.
	healthyPoll = time.Minute
	faultPoll   = 10 * time.Second
)

// observation is what one look has seen.
type observation struct {
	now     time.Time
	granted state.State
	// joined is set once a join has changed the kubelet.
	joined, reset       bool
	confErr, kubeletErr error
	servesExpired       bool
	addressLost         bool
	proxyErr            error
	cluster
}

func (o observation) kubeletRuns() bool { return o.joined && o.confErr == nil && o.kubeletErr == nil }

// cluster is what the API server last said.
type cluster struct {
	askedAt time.Time
	// askedWith is the certificate that apiErr is about.
	askedWith *x509.Certificate
	apiErr    error
	// node is the Node as last read. nodeKnown is set once it has been read.
	node      Node
	nodeKnown bool
	// proxyScheduled is set if the node has a pod of our kube-proxy. The API server is asked only while none runs.
	proxyScheduled bool
	// podsKnown is cleared while kube-proxy runs. A node without kube-proxy alternates between reading its Node and listing
	// its pods, and podsAreNext says which is due.
	podsKnown, podsAreNext bool
}

func (m *Monitor) observe(ctx context.Context) observation {
	root, report := m.cfg.Root, m.cfg.Report()
	o := observation{granted: report.State, joined: kubelet.HasDropIn(root), reset: kubelet.WasReset(root)}
	if o.joined {
		_, o.confErr = kubelet.ReadKubeconfig(root.Path(layout.KubeletKubeconfig))
		var served []*x509.Certificate
		if served, o.kubeletErr = m.cfg.Served(ctx); o.kubeletErr == nil && time.Now().After(served[0].NotAfter) {
			o.servesExpired = m.valid(identity.KubeletServing) != nil
		}
		if o.granted.Has(identity.KubeProxy) {
			o.proxyErr = m.cfg.KubeProxy(ctx)
		}
		m.ask(ctx, report, errors.Is(o.proxyErr, ErrNoKubeProxy))
		o.addressLost = o.kubeletRuns() && m.apiErr == nil && !m.node.Silent && kubelet.AddressLost(root, m.node.Address)
	}
	o.now, o.cluster = time.Now(), m.cluster
	return o
}

// valid returns a role's certificate on disk, unless that is missing or has expired.
func (m *Monitor) valid(role identity.Role) *x509.Certificate {
	if credential, err := sink.Read(m.cfg.Root, role); err == nil && time.Now().Before(credential.Leaf().NotAfter) {
		return credential.Leaf()
	}
	return nil
}

// ask brings m.cluster up to date, if a request is due.
func (m *Monitor) ask(ctx context.Context, report status.Report, noProxy bool) {
	client := m.valid(identity.KubeletClient)
	if client == nil {
		m.cluster = cluster{} // status.Assess reports the missing certificate, which is the cause of any other fault
		return
	}
	if !noProxy {
		m.podsKnown, m.proxyScheduled = false, report.State.Has(identity.KubeProxy)
	}
	waited, changed := time.Since(m.askedAt), !client.Equal(m.askedWith)
	troubled := m.apiErr != nil || noProxy && m.proxyScheduled || m.Suspects(status.CodeAddressNotGranted) || m.node.Silent
	urgent := changed && (report.Untried || m.apiErr != nil) || noProxy && !m.podsKnown && m.apiErr == nil
	if !urgent && waited < healthyPoll && (!troubled || waited < faultPoll) {
		return
	}
	m.askedAt, m.askedWith = time.Now(), client

	// A cluster without our kube-proxy is healthy, and must not cost a second request.
	podsOnly := noProxy && m.podsAreNext && !troubled && !urgent
	m.podsAreNext = !podsOnly
	var err error
	if !podsOnly {
		var node Node
		if node, err = m.cfg.Cluster.Node(ctx); err == nil {
			m.node, m.nodeKnown = node, true
		}
	}
	if err == nil && noProxy && (podsOnly || m.proxyScheduled || !m.podsKnown) {
		var scheduled bool
		if scheduled, err = m.cfg.Cluster.HasKubeProxy(ctx); err == nil {
			m.proxyScheduled, m.podsKnown = scheduled, true
		}
	}
	if m.apiErr = err; errors.Is(err, kubeapi.ErrRefused) && !time.Now().Before(client.NotAfter) {
		m.cluster = cluster{}
	}
}
