package attestor

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/policy"
)

const keptPolicy = "the policy is broken, so the last good one stays in force"

// livePolicy follows the policy file, and keeps the last good one across restarts.
type livePolicy struct {
	path, copyPath string
	log            hclog.Logger
	source         *policy.Source
	copied         *policy.Policy // in force until the file has been valid once
}

func openPolicy(root layout.Root, log hclog.Logger, check func(*policy.Policy) error) (*livePolicy, error) {
	l := &livePolicy{path: root.Path(layout.PolicyFile), copyPath: root.Path(layout.LastGoodPolicyFile), log: log}
	var err error
	if l.source, err = policy.NewSource(l.path, l.report, check); err != nil {
		if l.copied, _ = policy.Load(l.copyPath); l.copied == nil {
			return nil, err
		}
	}
	l.report(l.current(), err)
	return l, nil
}

func (l *livePolicy) current() *policy.Policy { return cmp.Or(l.source.Current(), l.copied) }

// watch has a mistake logged when it is made, and not at the next attestation.
func (l *livePolicy) watch(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
			l.current()
		}
	}
}

func (l *livePolicy) valid() bool { return l.source.Err() == nil }

func (l *livePolicy) report(p *policy.Policy, err error) {
	if err != nil {
		l.log.Error(keptPolicy, "reason", err.Error())
		return
	}
	l.log.Info("policy loaded", "nodes", len(p.Nodes), "pools", len(p.Pools), "sha256", fmt.Sprintf("%x", p.Hash))
	data, err := yamlfile.ReadBytes(l.path)
	if err != nil || sha256.Sum256(data) != p.Hash {
		return // it changed again, and will be reported again
	}
	if _, err := atomicfile.Ensure(l.copyPath, data, 0o600, 0o700); err != nil {
		l.log.Warn("the policy was not copied", "reason", err.Error())
	}
}
