package doctor

import (
	"context"
	"errors"
	"io/fs"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/pkg/attest"
)

var errNotJoined = errors.New("this machine has not joined")

// node holds what several checks need, each fetched once.
type node struct {
	root        layout.Root
	settings    func() (config.Config, error)
	state       func() (state.State, error)
	attestation func() (attestation, error)
	status      func() status.Status
	api         func() (*kubeapi.Client, error)
}

type attestation struct {
	grant attest.Grant
	// at is our clock when the grant came.
	at time.Time
}

func newNode(ctx context.Context, root layout.Root) *node {
	n := &node{root: root}
	n.settings = sync.OnceValues(func() (config.Config, error) {
		cfg, err := config.LoadPartial(root.Path(layout.ConfigFile))
		if err != nil {
			return cfg, skipped(errors.New("the configuration cannot be read")) // checkConfig says why
		}
		return cfg, nil
	})
	n.state = sync.OnceValues(func() (state.State, error) {
		granted, err := state.Load(root)
		if errors.Is(err, fs.ErrNotExist) {
			err = errNotJoined
		}
		if err != nil {
			return state.State{}, skipped(err)
		}
		return granted, nil
	})
	n.attestation = sync.OnceValues(func() (attestation, error) { return n.attest(ctx) })
	n.status = sync.OnceValue(func() status.Status { return status.Read(ctx, root) })
	n.api = sync.OnceValues(n.client)
	return n
}

func (n *node) attest(ctx context.Context) (attestation, error) {
	cfg, err := config.Load(n.root.Path(layout.ConfigFile))
	if err != nil {
		return attestation{}, skipped(errors.New("the configuration names no server"))
	}
	server, err := serverconn.Load(n.root, cfg.Server, cfg.TrustDomain)
	if err != nil {
		return attestation{}, err
	}
	prover, err := prover.Prover(cfg, n.root)
	if err != nil {
		return attestation{}, err
	}
	grant, err := server.Check(ctx, prover, "")
	return attestation{grant, time.Now()}, err
}

// client acts as the kubelet does.
func (n *node) client() (*kubeapi.Client, error) {
	granted, err := n.state()
	if err != nil {
		return nil, err
	}
	credential, err := sink.Read(n.root, identity.KubeletClient)
	if err != nil {
		return nil, skipped(err)
	}
	if time.Now().After(credential.Leaf().NotAfter) {
		return nil, skipped(errors.New("the node's certificate has expired")) // checkDaemon says why
	}
	return kubeapi.New(granted.APIServer, []byte(granted.ClusterCA), credential.TLS())
}
