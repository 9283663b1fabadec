package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/fleet/inventory"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const replaceHint = "pass --replace to change it, or to move the name to a new TPM"

// Enrolment is a request to enrol nodes, all or none. A node that is enrolled
// already keeps each setting that is left out, so that a new motherboard does
// not lose its boot profile by an oversight.
type Enrolment struct {
	Nodes []inventory.Row
	// Replace allows changes to nodes that are enrolled.
	Replace bool
	// DryRun reports each node, fails as the enrolment would, and changes nothing.
	DryRun bool
	// NoBootProfile takes the nodes' boot profiles away.
	NoBootProfile bool
	// SetIdentities makes the nodes' rows list exactly Identities, which may be none.
	SetIdentities bool
	Identities    []identity.Role
	// Change applies to every node, before its own.
	Change policy.PlacementChange
}

// Enroll adds nodes to the policy, and makes their entries so that they join at once.
func (f *Fleet) Enroll(ctx context.Context, e Enrolment) error {
	// The policy is not locked during a question, so the enrolment starts again after it.
	err := f.enroll(ctx, e, nil)
	asks, ok := errors.AsType[unconfirmed](err)
	if !ok {
		return err
	}
	for _, line := range asks {
		f.Report("%s", line)
	}
	if err := f.Confirm(markedQuestion); err != nil {
		return err
	}
	return f.enroll(ctx, e, asks)
}

// unconfirmed has a line for each right that a node would get, and that the operator has not named,
// and for each control-plane host that would be denied.
type unconfirmed []string

func (unconfirmed) Error() string {
	return "the policy was changed meanwhile, so nothing was enrolled: run the command again"
}

// unnamedRights lists the rights that nodes would get from an inventory's cell or through a label. Those are easily overlooked.
func (e Enrolment) unnamedRights(nodes []policy.Node, before, after *policy.Policy) (lines unconfirmed) {
	for _, node := range nodes {
		old, _ := before.NodeByName(node.Name)
		if named := e.Change.ControlPlane; node.ControlPlane && !old.ControlPlane && (named == nil || !*named) {
			lines = append(lines, fmt.Sprintf("! node %s: as a control-plane host, it may receive the cluster's CA keys", node.Name))
		}
		for _, role := range node.Identities {
			if after.Identities[role].Privileged && !slices.Contains(old.Identities, role) && !slices.Contains(node.Listed, role) {
				lines = append(lines, fmt.Sprintf("! node %s: the privileged identity %s selects it", node.Name, role))
			}
		}
	}
	return lines
}

func (f *Fleet) enroll(ctx context.Context, e Enrolment, agreed unconfirmed) error {
	// Held until the entries are made too, so that prune and apply see both or neither.
	locked, err := yamlfile.Lock(f.policyFile())
	if err != nil {
		return err
	}
	defer locked.Unlock()
	state, err := f.registry.Read(ctx)
	down := errors.Is(err, registry.ErrDown)
	if err != nil && !down {
		return err
	}
	var nodes []policy.Node
	var before *policy.Policy
	var needsReplace error
	text, after, err := policy.Draft(f.policyFile(), func(editor *policy.Editor) (err error) {
		before = editor.Policy()
		if nodes, err = e.complete(before); err != nil {
			return err
		}
		if !e.Replace {
			if err = editor.Add(nodes...); !errors.Is(err, policy.ErrEnrolled) {
				return err
			}
			if needsReplace = hint.Wrap(err, replaceHint); !e.DryRun {
				return needsReplace
			}
		}
		return editor.Put(nodes...)
	})
	if err != nil {
		return err
	}
	for i, node := range nodes {
		nodes[i], _ = after.NodeByName(node.Name) // with the identities that select it
	}
	pl := makePlan(after, nodes, state)
	asks := append(e.unnamedRights(nodes, before, after), f.replacedControlPlane(ctx, pl, state, before, after)...)
	if len(pl.moves) > 0 && !e.Replace && needsReplace == nil {
		needsReplace = hint.Wrap(fmt.Errorf("SPIRE has other entries, and enrolling would mean that %s", pl.moves[0]), replaceHint)
	}
	err = cmp.Or(needsReplace, errors.Join(pl.skipped...))
	if e.DryRun {
		f.reportRows("would enrol", nodes, before, after)
		for _, line := range asks {
			f.Report("%s", line)
		}
		if down {
			f.Warn("SPIRE is not running, so the rows were not compared with the revoked machines")
		}
		return err
	}
	if err != nil {
		return err
	}
	if len(asks) > 0 && !slices.Equal(asks, agreed) {
		return asks
	}
	if !down {
		// Afterwards, nothing says which machine had the name.
		if err := f.rememberLost(ctx, before, state, movedNames(nodes, before)...); err != nil {
			return err
		}
	}
	if err := locked.Replace(text, policy.FileMode); err != nil {
		return err
	}
	f.reportRows("enrolled", nodes, before, after)
	if down && !e.Replace {
		f.Warn("SPIRE is not running, so entries are made when a node first attests")
		return nil
	}
	if err := f.execute(ctx, pl, state); err != nil {
		return hint.Wrap(fmt.Errorf("the policy is saved, but SPIRE's entries are not: %w", err), "once SPIRE runs, run `spirelet-server policy apply`")
	}
	for _, move := range pl.moves {
		f.Report("%s", move)
	}
	return nil
}

// movedNames returns the names that another machine had before.
func movedNames(nodes []policy.Node, before *policy.Policy) (names []string) {
	for _, node := range nodes {
		if old, known := before.NodeByName(node.Name); known && old.EK != node.EK {
			names = append(names, node.Name)
		}
	}
	return names
}

// reportRows says of each node whether it is new, changed or unchanged.
func (f *Fleet) reportRows(verb string, nodes []policy.Node, before, after *policy.Policy) {
	changes := map[string][]string{}
	for _, change := range policy.Compare(before, after).Changes {
		changes[change.Name] = append(changes[change.Name], change.Detail())
	}
	for _, node := range nodes {
		switch _, known := before.NodeByName(node.Name); {
		case !known && node.Summary() != "":
			f.Report("%s %s (new: %s)", verb, node.Name, node.Summary())
		case !known:
			f.Report("%s %s (new)", verb, node.Name)
		case len(changes[node.Name]) > 0:
			f.Report("%s %s (changed: %s)", verb, node.Name, strings.Join(changes[node.Name], "; "))
		default:
			f.Report("%s %s (unchanged)", verb, node.Name)
		}
	}
}

// Rows returns the nodes as lines for a policy that is kept elsewhere. Only with Replace
// does it read the policy at path, for the settings that they keep.
func (e Enrolment) Rows(path string) (rows []byte, err error) {
	old := new(policy.Policy)
	if e.Replace {
		if old, err = policy.Load(path); err != nil {
			return nil, hint.Wrap(err, "away from the server, leave out --replace and give every setting")
		}
	}
	nodes, err := e.complete(old)
	if err != nil {
		return nil, err
	}
	if err := (&policy.Policy{Nodes: nodes}).CheckNewNames(old); err != nil {
		return nil, err
	}
	return policy.Rows(nodes)
}

// complete gives the nodes the settings that they keep from p.
func (e Enrolment) complete(p *policy.Policy) ([]policy.Node, error) {
	nodes := make([]policy.Node, len(e.Nodes))
	for i, row := range e.Nodes {
		node := row.Node
		old, _ := p.NodeByName(node.Name)
		node.Placement = row.Change.Apply(e.Change.Apply(old.Placement))
		node.EK = cmp.Or(node.EK, old.EK)
		if len(node.Addresses) == 0 {
			node.Addresses = old.Addresses
		}
		if node.BootProfile == "" && !e.NoBootProfile {
			node.BootProfile = old.BootProfile
		}
		if node.Listed = old.Listed; e.SetIdentities {
			node.Listed = e.Identities
		}
		if node.EK == (identity.Digest{}) || len(node.Addresses) == 0 {
			return nil, hint.Wrap(fmt.Errorf("the new node %s needs --ek and --address", node.Name), "`spirelet identity` on the machine prints both")
		}
		nodes[i] = node
	}
	return nodes, nil
}

// checkNotRevoked returns why a node of the policy may have no entries, or nil.
func checkNotRevoked(state *registry.State, node policy.Node) error {
	if _, ok := state.Tombstones[admit.Machine(node)]; ok {
		return hint.Wrap(fmt.Errorf("the TPM of %s is revoked", node.Name), "if it can be trusted again, run `spirelet-server readmit %s`", node.EK)
	}
	if reservation, ok := state.Reservations[node.Name]; ok {
		return hint.Wrap(fmt.Errorf("the name %s is reserved for a revoked machine, whose certificates last until %s", node.Name, reservation.Until.Format(time.RFC3339)),
			"choose another name, or run `spirelet-server prune` after that time")
	}
	return nil
}
