package fleet

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Apply brings the entries of the policy's nodes and of cloud nodes in line with it. Prune handles the rest.
// A file, if one is named, becomes this server's policy, unless it has a mistake or the operator declines.
func (f *Fleet) Apply(ctx context.Context, file string) error {
	path := cmp.Or(file, f.policyFile())
	text, err := yamlfile.ReadBytes(path)
	if err != nil {
		return err
	}
	p, err := policy.Parse(path, text)
	if err != nil {
		return err
	}
	if file != "" {
		if err := f.clouds.Check(p.Cloud); err != nil {
			return err
		}
	}
	WarnAboutHost(f.root, p, f.Warn)
	state, err := f.registry.Read(ctx)
	if err != nil {
		return err
	}
	pl := makePlan(p, p.Nodes, state)
	pl.addInstances(p, state, f.findPools(ctx, p, state))
	for _, reason := range pl.skipped {
		f.Warn("skipped: %v", reason)
	}
	for _, move := range pl.moves {
		f.Report("%s", move)
	}
	if question := pl.question(); question != "" {
		if err := f.Confirm(question); err != nil {
			return err
		}
	}
	if file != "" {
		if err := policy.Replace(f.policyFile(), text); err != nil {
			return err
		}
		f.Report("the policy of this server is now %s (sha256 %x)", file, p.Hash)
	}
	if err := f.execute(ctx, pl, state); err != nil {
		return err
	}
	f.Report("entries: %d created, %d changed, %d deleted", len(pl.create), len(pl.update), len(pl.delete))
	return nil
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
