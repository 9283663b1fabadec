package health

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
)

// loadTime is how long a new deny list may take to reach an API server.
const loadTime = 10 * time.Second

// protection is what the cluster does about a stolen or revoked certificate.
type protection struct {
	// err is why the cluster's objects are not known.
	err   error
	lease cluster.Lease
	// syncSilence is the age of the Lease when it was read.
	syncSilence time.Duration
	// flags are those of the API server's mirror pod on each control-plane Node.
	flags      map[string]cluster.Flags
	apiServers []apiServer

	list    denylist.List
	listErr error
}

// apiServer is what one API server answered.
type apiServer struct {
	address string
	// hasList is set if it has loaded any deny list, and current if it has this server's latest.
	hasList, current bool
	listErr          error
	restrictsNodes   bool
	restrictionErr   error
}

// askProtection reads the cluster as the sync's user. It tests NodeRestriction with node, a client that has a node's certificate.
func (o Observer) askProtection(ctx context.Context, server string, clusterCA certset.Set, node *kubeapi.Client) *protection {
	p := &protection{flags: map[string]cluster.Flags{}}
	p.listErr = bounded(ctx, func(ctx context.Context) (err error) {
		p.list, _, err = denial.Current(ctx, o.Registry, nil)
		return err
	})
	var client *cluster.Client
	p.err = bounded(ctx, func(ctx context.Context) error {
		certificate, err := o.Registry.MintID(ctx, identity.SyncID(o.Settings.TrustDomain), time.Minute)
		if err == nil {
			client, err = cluster.ConnectAsSync(server, clusterCA, certificate)
		}
		if err != nil {
			return err
		}
		return p.read(ctx, client)
	})
	if p.err != nil {
		return p
	}
	var all sync.WaitGroup
	for i := range p.apiServers {
		all.Go(func() {
			s := &p.apiServers[i]
			s.restrictsNodes, s.restrictionErr = restrictsNodes(ctx, node.At(s.address))
			s.listErr = bounded(ctx, func(ctx context.Context) error { return s.probe(ctx, client, p.list.Serial) })
		})
	}
	all.Wait()
	return p
}

func (p *protection) read(ctx context.Context, client *cluster.Client) (err error) {
	if p.lease, err = client.FindSyncLease(ctx); err != nil {
		return err
	}
	p.syncSilence = time.Since(p.lease.Renewed.Time)
	nodes, err := client.ControlPlaneNodes(ctx)
	if err != nil {
		return err
	}
	for _, node := range nodes {
		pods, err := client.StaticPods(ctx, node)
		if err != nil {
			return err
		}
		if pod, ok := pods[cluster.APIServerPod]; ok {
			p.flags[node] = pod.Main().Flags()
		}
	}
	addresses, err := client.APIServers(ctx)
	for _, address := range addresses {
		p.apiServers = append(p.apiServers, apiServer{address: address})
	}
	return err
}

// probe gives an API server that has an older list the time to load this one.
func (s *apiServer) probe(ctx context.Context, client *cluster.Client, serial uint64) error {
	own, err := client.At(s.address)
	if err != nil {
		return err
	}
	if s.hasList, err = own.HasLoaded(ctx, 0); !s.hasList {
		return err
	}
	for deadline := time.Now().Add(loadTime); ; {
		if s.current, err = own.HasLoaded(ctx, serial); s.current || err != nil || time.Now().After(deadline) || !retry.Sleep(ctx, time.Second) {
			return err
		}
	}
}

// restrictsNodes is a dry run of a node that registers as a control-plane host.
func restrictsNodes(ctx context.Context, api *kubeapi.Client) (bool, error) {
	defer api.Close()
	var node struct {
		Metadata struct {
			Name   string            `json:"name"`
			Labels map[string]string `json:"labels"`
		} `json:"metadata"`
	}
	node.Metadata.Name, node.Metadata.Labels = probeNode, map[string]string{layout.ControlPlaneLabel: ""}
	body, err := json.Marshal(node)
	if err != nil {
		return false, err
	}
	err = api.Do(ctx, kubeapi.Request{Method: http.MethodPost, Path: "/api/v1/nodes?dryRun=All", Body: body}, nil)
	// Only the text says which plugin refused.
	if refusal, ok := errors.AsType[*kubeapi.StatusError](err); ok && strings.Contains(refusal.Message, "is not allowed to set the following labels") {
		return true, nil
	}
	return false, err
}
