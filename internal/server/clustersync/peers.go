package clustersync

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/policy"
)

const (
	announceEvery = time.Minute
	// peerTimeout is how long a silent server still counts.
	peerTimeout = 5 * time.Minute
)

// peers is what the servers know of each other, through a ConfigMap.
type peers struct {
	host, key string
	guards    []string
	// others is nil while they cannot be read.
	others atomic.Pointer[[]cluster.SyncServer]
}

func newPeers(root layout.Root, guards []cluster.Guard) *peers {
	// Either may be missing, or the same on two hosts. The key must only outlast a restart.
	host, _ := os.Hostname()
	id, _ := os.ReadFile(root.Path("/etc/machine-id"))
	p := &peers{host: host, key: fmt.Sprintf("%.8x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", host, id, root)))}
	for _, g := range guards {
		p.guards = append(p.guards, g.Digest)
	}
	return p
}

// read notes what the other servers say. It returns what this one last said, and the keys of those that are silent.
func (p *peers) read(ctx context.Context, c *cluster.Client) (said cluster.SyncServer, silent []string) {
	servers, err := c.SyncServers(ctx)
	if err != nil {
		p.others.Store(nil)
		return said, nil
	}
	said = servers[p.key]
	delete(servers, p.key)
	for key, other := range servers {
		if time.Since(other.Seen).Abs() > peerTimeout {
			silent = append(silent, key)
			delete(servers, key)
		}
	}
	p.others.Store(new(slices.Collect(maps.Values(servers))))
	return said, silent
}

// exchange calls read. It then writes this server's own entry, if that has changed or is older than announceEvery.
func (p *peers) exchange(ctx context.Context, c *cluster.Client, inForce *policy.Policy) {
	said, silent := p.read(ctx, c)
	own := cluster.SyncServer{Host: p.host, Seen: time.Now().UTC().Truncate(time.Second), Policy: policyHash(inForce), Guards: p.guards}
	if said.Policy != own.Policy || !slices.Equal(said.Guards, own.Guards) || time.Since(said.Seen).Abs() > announceEvery {
		_ = c.PutSyncServer(ctx, p.key, own, silent) // the next call tries again
	}
}

func policyHash(p *policy.Policy) string { return hex.EncodeToString(p.Hash[:]) }

// disagreement returns a sentence unless every other server is known to have this policy.
func (p *peers) disagreement(inForce *policy.Policy) string {
	others := p.others.Load()
	if others == nil {
		return "the other servers' policies cannot be read from the ConfigMap kube-system/" + cluster.SyncName
	}
	for _, other := range *others {
		if other.Policy != policyHash(inForce) {
			return "the servers' policies differ"
		}
	}
	return ""
}

// haveGuard reports whether another server's release has a guard with this digest.
func (p *peers) haveGuard(digest string) bool {
	others := p.others.Load()
	return others != nil && slices.ContainsFunc(*others, func(other cluster.SyncServer) bool { return slices.Contains(other.Guards, digest) })
}
