package fleet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

const markedQuestion = `Make the changes that are marked "!"?`

// Apply brings the entries of the policy's nodes and of cloud nodes in line with it. Prune handles the rest.
// A file, if one is named, becomes this server's policy, unless it has a mistake or the operator declines.
func (f *Fleet) Apply(ctx context.Context, file string) error {
	// Read before anything is shown, so that a later edit is noticed. It may be missing or broken.
	shown, _ := yamlfile.ReadBytes(f.policyFile())
	path := cmp.Or(file, f.policyFile())
	text, err := yamlfile.ReadBytes(path)
	if err != nil {
		return err
	}
	p, err := policy.Parse(path, text)
	if err != nil {
		return err
	}
	WarnAboutHost(f.root, p, f.Warn)
	s, err := f.survey(ctx)
	if err != nil {
		return err
	}
	var question string
	before := p
	if file != "" {
		if old, err := f.quietly().policyInForce(); err == nil { // review reports the error
			before = old
		}
		if question, err = f.review(ctx, p, s); err != nil {
			return err
		}
	}
	pools := f.findPools(ctx, p, s.state)
	planFor := func(state *registry.State) plan {
		pl := makePlan(p, p.Nodes, state)
		pl.addInstances(p, state, pools)
		return pl
	}
	agreed := planFor(s.state)
	for _, reason := range agreed.skipped {
		f.Warn("skipped: %v", reason)
	}
	for _, move := range agreed.moves {
		f.Report("%s", move)
	}
	for _, line := range f.replacedControlPlane(ctx, agreed, s.state, before, p) {
		f.Report("%s", line)
		question = cmp.Or(question, markedQuestion)
	}
	if f.Print != nil {
		return f.Print(text)
	}
	if question = strings.TrimSpace(question + " " + agreed.question()); question != "" {
		if err := f.Confirm(question); err != nil {
			return err
		}
	}

	locked, err := yamlfile.Lock(f.policyFile())
	if err != nil {
		return err
	}
	defer locked.Unlock()
	state, err := f.registry.Read(ctx)
	if err != nil {
		return err
	}
	pl := planFor(state)
	if now := sha256.Sum256(locked.Text); now != sha256.Sum256(shown) && now != p.Hash || pl.takesMoreThan(agreed) {
		return hint.Wrap(errors.New("the policy or the nodes were changed meanwhile, so nothing was applied"), "run the command again, to see what it would change now")
	}
	if file != "" {
		if err := f.rememberLost(ctx, before, state, movedNames(p.Nodes, before)...); err != nil {
			return err
		}
		if err := locked.Replace(text, policy.FileMode); err != nil {
			return err
		}
		f.Report("the policy of this server is now a copy of %s (sha256 %x)", file, p.Hash)
	}
	if err := f.execute(ctx, pl, state); err != nil {
		return err
	}
	f.Report("entries: %d created, %d changed, %d deleted", len(pl.create), len(pl.update), len(pl.delete))
	renamed := func(name string) bool { _, enrolled := admit.Enrolled(p, state.MachineOf(name)); return enrolled }
	if left := slices.DeleteFunc(unenrolledNames(p, state), renamed); len(left) > 0 {
		f.Warn("%d nodes are not in the policy, and are refused: %.400s; `spirelet-server prune` deletes their entries", len(left), strings.Join(left, " "))
	}
	return nil
}

// review shows what replacing the policy in force with p would change, and returns what to ask first, or "".
func (f *Fleet) review(ctx context.Context, p *policy.Policy, s survey) (question string, err error) {
	if err := f.clouds.Check(p.Cloud); err != nil {
		return "", err
	}
	old, err := f.policyInForce()
	if err != nil {
		f.Warn("the file cannot be compared with this server's policy: %v", err)
		return "Apply it without seeing what it changes?", nil
	}
	if err := p.CheckNewNames(old); err != nil {
		return "", err
	}
	diff := policy.Compare(old, p)
	f.ShowDiff(diff)
	if len(diff.Changes) == 0 {
		return "", nil
	}

	// A stricter check drops nodes too, which the two files alone do not show.
	refused, err := f.refusals(ctx, p, s)
	if err != nil {
		return "", err
	}
	refused, _ = f.splitByCause(ctx, old, s, refused)
	refused = slices.DeleteFunc(refused, func(r refusedNode) bool { return r.code == wire.CodeNotEnrolled || r.code == wire.CodeNameTaken })
	for _, r := range refused {
		f.Report("! it would refuse %v", r.err)
	}
	if diff.Risky+len(refused) > 0 {
		question = markedQuestion
	}
	return question, nil
}

// ShowDiff reports each change, and their number.
func (c Console) ShowDiff(diff policy.Diff) {
	for _, change := range diff.Changes {
		c.Report("%s", change)
	}
	c.Report("changes to the policy: %d, of which %d drop or move a node or weaken a check", len(diff.Changes), diff.Risky)
}

// takesMoreThan reports whether pl takes a name or a role from a machine, and other does not.
func (pl plan) takesMoreThan(other plan) bool {
	moves, lost := map[string]bool{}, map[identity.Node]bool{}
	for _, move := range other.moves {
		moves[move] = true
	}
	for _, entry := range other.lost {
		lost[entry.Node] = true
	}
	return slices.ContainsFunc(pl.moves, func(move string) bool { return !moves[move] }) ||
		slices.ContainsFunc(pl.lost, func(entry registry.Entry) bool { return !lost[entry.Node] })
}

// question asks to confirm the names and roles that machines would lose. It is "" if there are none.
func (pl plan) question() string {
	const take = "Take these names from the machines that hold them"
	switch {
	case len(pl.moves) > 0 && len(pl.lost) > 0:
		return take + ", and stop renewing " + describeLosses(pl.lost) + "?"
	case len(pl.moves) > 0:
		return take + "?"
	case len(pl.lost) > 0:
		return "Stop renewing " + describeLosses(pl.lost) + "?"
	}
	return ""
}

// describeLosses counts the nodes that lose each role.
func describeLosses(lost []registry.Entry) string {
	nodes := map[identity.Role]int{}
	for _, entry := range lost {
		nodes[entry.Role]++
	}
	var parts []string
	for _, role := range slices.Sorted(maps.Keys(nodes)) {
		parts = append(parts, fmt.Sprintf("%s's certificate on %d nodes", role, nodes[role]))
	}
	return strings.Join(parts, ", ")
}
