package registry

import (
	"context"
	"slices"
	"time"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
)

const (
	kubeadmKind     = "kubeadm"
	enforcementKind = "enforced"
	enforcementKey  = "cluster"
)

// KubeadmRule says whether the kubelet certificates that kubeadm gave to a name work. Its values are a stored format.
type KubeadmRule string

// The rules.
const (
	// KubeadmDefault lets them work until Enforcement is on.
	KubeadmDefault KubeadmRule = ""
	// KubeadmDenied is for a node that was adopted or revoked.
	KubeadmDenied KubeadmRule = "denied"
	// KubeadmExcepted lets them work, and be renewed.
	KubeadmExcepted KubeadmRule = "excepted"
	// KubeadmTolerated lets them work until they expire.
	KubeadmTolerated KubeadmRule = "tolerated"
	// KubeadmLeft is KubeadmExcepted for a node that has gone back to kubeadm. Its Node may still say that it is adopted.
	KubeadmLeft KubeadmRule = "left"
)

// Kubeadm is a name's rule. A rule that may have been an exception is never deleted, or an older copy of the records could bring the exception back.
type Kubeadm struct {
	Node string
	Rule KubeadmRule
	Time time.Time

	// sameList is set if the deny list does not tell this rule from the one that it replaces.
	sameList bool
}

func (rule KubeadmRule) renews() bool { return rule == KubeadmExcepted || rule == KubeadmLeft }

// Enforcement says whether kubeadm's kubelet certificates are denied, unless their name is excepted.
type Enforcement struct {
	On bool
	// Tokens are the users of the bootstrap tokens that may still join nodes.
	Tokens []string
	Time   time.Time
}

// NewKubeadm returns the record that gives a name another rule.
func (s *State) NewKubeadm(name string, rule KubeadmRule) Kubeadm {
	old := s.Kubeadm[name]
	return Kubeadm{name, rule, after(old.Time), old.Rule.renews() && rule.renews()}
}

// PutKubeadm writes over names' rules.
func (r *Registry) PutKubeadm(ctx context.Context, rules ...Kubeadm) (err error) {
	if len(rules) == 0 {
		return nil
	}
	records := make([]*types.Entry, len(rules))
	for i, k := range rules {
		if records[i], err = r.record(kubeadmKind, k.Node, recordBody{Rule: k.Rule, Time: k.Time}); err != nil {
			return err
		}
	}
	// A node can say that it leaves as often as it likes, and each new list makes every API server reload.
	if err := r.put(ctx, records...); err != nil || !slices.ContainsFunc(rules, func(k Kubeadm) bool { return !k.sameList }) {
		return err
	}
	return r.outdateList(ctx, nil)
}

// DeleteKubeadm gives a name KubeadmDefault, and leaves no record.
func (r *Registry) DeleteKubeadm(ctx context.Context, name string) error {
	return r.outdateList(ctx, r.delete(ctx, entryID(kubeadmKind, name)))
}

// PutEnforcement sets State.Enforcement.
func (r *Registry) PutEnforcement(ctx context.Context, on bool, tokens []string) error {
	state, err := r.readSelected(ctx, recordSelector(enforcementKind, enforcementKey))
	if err != nil {
		return err
	}
	var earlier time.Time
	if state.Enforcement != nil {
		earlier = state.Enforcement.Time
	}
	return r.outdateList(ctx, r.putRecord(ctx, enforcementKind, enforcementKey, recordBody{Enforced: on, Tokens: tokens, Time: after(earlier)}))
}
