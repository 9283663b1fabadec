package denial

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const (
	// undoFile is empty. It exists from an `enforce --undo` until that is stored in the datastore.
	undoFile = layout.ServerStateDir + "/enforce-undone"
	// maxTokens is how many excepted tokens fit in one record.
	maxTokens = 32
)

// TokenUser matches the user of a bootstrap token.
var TokenUser = regexp.MustCompile(`^system:bootstrap:[a-z0-9]{6}$`)

// OnKubeadm names the Nodes that may run on a certificate of kubeadm's which still works: all that are not seen to be on ours.
func OnKubeadm(ctx context.Context, r *registry.Registry, client *cluster.Client) ([]string, error) {
	reports, err := client.NodeAnnotations(ctx, layout.CAReportAnnotation)
	if err != nil {
		return nil, err
	}
	p, err := policyInForce(r)
	if err != nil {
		return nil, err
	}
	// A node that has gone back to kubeadm has its agent for a while yet, but has lost its label and its report.
	joined := map[string]bool{}
	for name, report := range reports {
		joined[name] = report != "" && !p.Cluster.KubeProxy
	}
	if p.Cluster.KubeProxy {
		labelled, err := client.LabelledNodes(ctx)
		if err != nil {
			return nil, err
		}
		for _, name := range labelled {
			joined[name] = true
		}
	}
	state, err := r.Read(ctx)
	if err != nil {
		return nil, err
	}
	agents, err := r.Agents(ctx)
	if err != nil {
		return nil, err
	}
	var names []string
	for name := range reports {
		_, reserved := state.Reservations[name]
		rule := state.Kubeadm[name].Rule
		onOurs := joined[name] && agents[state.MachineOf(name)].After(time.Now()) && rule != registry.KubeadmLeft
		if !onOurs && !reserved && rule != registry.KubeadmDenied {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names, nil
}

// Enforce denies every kubelet certificate of kubeadm's, and replaces the exceptions. users may still
// ask for certificates: each is a node's or a token's. Any other Node that is on such a certificate
// keeps it until it expires, so that none is cut off. It returns their names.
func Enforce(ctx context.Context, r *registry.Registry, client *cluster.Client, users []string, by string) (tolerated []string, err error) {
	if err := prepare(ctx, r); err != nil {
		return nil, err
	}
	onKubeadm, err := OnKubeadm(ctx, r, client)
	if err != nil {
		return nil, err
	}
	state, err := r.ReadRecords(ctx)
	if err != nil {
		return nil, err
	}
	rules := map[string]registry.KubeadmRule{}
	var tokens []string
	for _, user := range users {
		if name, isNode := strings.CutPrefix(user, identity.NodeUserPrefix); isNode && identity.CheckName(name) == nil {
			rules[name] = registry.KubeadmExcepted
			if old := state.Kubeadm[name].Rule; old == registry.KubeadmDenied || old == registry.KubeadmLeft {
				rules[name] = registry.KubeadmLeft
			}
		} else if TokenUser.MatchString(user) && !slices.Contains(tokens, user) {
			tokens = append(tokens, user)
		}
	}
	for _, name := range onKubeadm {
		if _, excepted := rules[name]; !excepted {
			rules[name], tolerated = registry.KubeadmTolerated, append(tolerated, name)
		}
	}
	if len(tokens) > maxTokens {
		return nil, fmt.Errorf("at most %d tokens can be excepted, not %d", maxTokens, len(tokens))
	}

	var granted, withdrawn []registry.Kubeadm
	for name, old := range state.Kubeadm {
		if _, stays := rules[name]; !stays && old.Rule != registry.KubeadmDenied && old.Rule != registry.KubeadmDefault {
			withdrawn = append(withdrawn, state.NewKubeadm(name, registry.KubeadmDefault))
		}
	}
	trial := denylist.List{Enforce: true, Entries: build(state).list.Entries}
	for name, rule := range rules {
		if trial.Excepted = append(trial.Excepted, name); state.Kubeadm[name].Rule != rule {
			granted = append(granted, state.NewKubeadm(name, rule))
		}
	}
	if trial.Fit().LeftOut.Enforce {
		return nil, hint.Wrap(fmt.Errorf("the deny list has no room for %d exceptions", len(rules)), "adopt more of them first")
	}
	// Exceptions are granted first and withdrawn last, so that no list in between denies a node that the final one allows.
	if err := r.PutKubeadm(ctx, granted...); err != nil {
		return nil, err
	}
	if err := r.PutEnforcement(ctx, true, tokens); err != nil {
		return nil, err
	}
	reason := fmt.Sprintf("may renew: %q; may run until their certificates expire: %q", users, tolerated)
	audit.Write(r.Root(), audit.Event{Action: "enforced", By: by, Reason: reason})
	return tolerated, r.PutKubeadm(ctx, withdrawn...)
}

// importEnforcement finishes an `enforce` that only the cluster knows of: the first release's, or one
// that ran away from the server. The caller has checked that the datastore has no record of enforcement.
func importEnforcement(ctx context.Context, r *registry.Registry, client *cluster.Client) (found bool, err error) {
	found, users, err := client.EnforcedFor(ctx)
	if !found {
		return false, err
	}
	// The policy is not signed, so it cannot bring back certificates that the server has denied.
	state, err := r.ReadRecords(ctx)
	if err != nil || state.Enforcement != nil {
		return true, err
	}
	users = slices.DeleteFunc(users, func(user string) bool {
		return state.Kubeadm[strings.TrimPrefix(user, identity.NodeUserPrefix)].Rule == registry.KubeadmDenied
	})
	_, err = Enforce(ctx, r, client, users, "the cluster, which had the admission policy of `enforce`")
	return true, err
}

// Unenforce undoes Enforce. It first leaves a note on this host, so that even if it then fails
// because SPIRE is down, no list that this host makes later enforces.
func Unenforce(ctx context.Context, r *registry.Registry, by string) error {
	if err := atomicfile.Write(r.Root().Path(undoFile), nil, 0o600); err != nil {
		if r.PutEnforcement(ctx, false, nil) != nil { // the disk may be full
			return err
		}
	}
	audit.Write(r.Root(), audit.Event{Action: "unenforced", By: by})
	return prepare(ctx, r)
}

func finishUndo(ctx context.Context, r *registry.Registry) error {
	if !r.Root().Has(undoFile) {
		return nil
	}
	if err := repair(ctx, r); err != nil {
		return err
	}
	if err := r.PutEnforcement(ctx, false, nil); err != nil {
		return err
	}
	return atomicfile.Remove(r.Root().Path(undoFile))
}
