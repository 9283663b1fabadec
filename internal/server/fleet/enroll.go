package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const replaceHint = "pass --replace to change it, or to move the name to a new TPM"

// Enrolment is a request to enrol nodes, all or none. A node that is enrolled
// already keeps each setting that is left out, so that a new motherboard does
// not lose its boot profile by an oversight.
type Enrolment struct {
	Nodes []policy.Node
	// Replace allows changes to nodes that are enrolled.
	Replace bool
	// NoBootProfile takes the nodes' boot profiles away.
	NoBootProfile bool
	// SetIdentities gives the nodes exactly Identities, which may be none.
	SetIdentities bool
	Identities    []identity.Role
}

// Enroll adds nodes to the policy, and makes their entries so that they join at once.
func (f *Fleet) Enroll(ctx context.Context, e Enrolment) error {
	state, err := f.registry.Read(ctx)
	down := errors.Is(err, registry.ErrDown)
	if err != nil && !down {
		return err
	}
	var nodes []policy.Node
	var pl plan
	_, err = policy.Edit(f.policyFile(), func(editor *policy.Editor) (err error) {
		if nodes, err = e.write(editor); err != nil {
			return err
		}
		pl = makePlan(editor.Policy(), nodes, state)
		if len(pl.moves) > 0 && !e.Replace {
			return hint.Wrap(fmt.Errorf("SPIRE has other entries, and enrolling would mean that %s", pl.moves[0]), replaceHint)
		}
		return errors.Join(pl.skipped...)
	})
	if err != nil {
		return err
	}
	for _, node := range nodes {
		f.Report("enrolled %s", node.Name)
	}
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
	if len(pl.moves) > 0 {
		f.Warn("certificates that were issued before stay valid until they expire")
	}
	return nil
}

// Rows returns the nodes as lines for a policy that is kept elsewhere.
func (e Enrolment) Rows() ([]byte, error) {
	nodes, err := e.complete(new(policy.Policy))
	if err != nil {
		return nil, err
	}
	return policy.Rows(nodes)
}

// complete gives the nodes the settings that they keep from p.
func (e Enrolment) complete(p *policy.Policy) ([]policy.Node, error) {
	nodes := make([]policy.Node, len(e.Nodes))
	for i, node := range e.Nodes {
		old, _ := p.NodeByName(node.Name)
		node.EK = cmp.Or(node.EK, old.EK)
		if len(node.Addresses) == 0 {
			node.Addresses = old.Addresses
		}
		if node.BootProfile == "" && !e.NoBootProfile {
			node.BootProfile = old.BootProfile
		}
		if node.Identities = old.Identities; e.SetIdentities {
			node.Identities = e.Identities
		}
		if node.EK == (identity.Digest{}) || len(node.Addresses) == 0 {
			return nil, hint.Wrap(fmt.Errorf("the new node %s needs --ek and --address", node.Name), "`spirelet identity` on the machine prints both")
		}
		nodes[i] = node
	}
	return nodes, nil
}

func (e Enrolment) write(editor *policy.Editor) ([]policy.Node, error) {
	nodes, err := e.complete(editor.Policy())
	if err != nil {
		return nil, err
	}
	if e.Replace {
		return nodes, editor.Put(nodes...)
	}
	err = editor.Add(nodes...)
	if errors.Is(err, policy.ErrEnrolled) {
		err = hint.Wrap(err, replaceHint)
	}
	return nodes, err
}

// checkNotRevoked returns why a node of the policy may have no entries, or nil.
func checkNotRevoked(state *registry.State, node policy.Node) error {
	if tombstone, ok := state.Tombstones[admit.Machine(node)]; ok {
		return hint.Wrap(fmt.Errorf("the TPM of %s is revoked", node.Name), "if it can be trusted again, run `spirelet-server readmit %s`", tombstone.Node)
	}
	if reservation, ok := state.Reservations[node.Name]; ok {
		return hint.Wrap(fmt.Errorf("the name %s is reserved for a revoked machine, whose certificates last until %s", node.Name, reservation.Until.Format(time.RFC3339)),
			"choose another name, or run `spirelet-server prune` after that time")
	}
	return nil
}
