package policygit

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/policy"
)

// applied is the last commit that the server applied. Before the first, it is the zero value.
type applied struct {
	commit string
	// rewritten is set if the newest commit does not descend from it.
	rewritten bool
	text      []byte
}

func (p Puller) lastApplied(ctx context.Context, state State, newest string) applied {
	last := applied{commit: state.Applied}
	if last.commit != "" {
		last.rewritten = !p.cache().descends(ctx, newest, last.commit)
		last.text, _ = p.cache().read(ctx, last.commit, state.Path) // undone reports a text that is missing
	}
	return last
}

// undone returns why a pull with these changes needs an approval: it would undo a commit, or an edit on this server.
func (last applied) undone(inForce *policy.Policy, pull policy.Diff) (reasons []string) {
	if last.commit == "" {
		return nil
	}
	// An old commit would bring back the nodes that were dropped since, and its signature is still good.
	if last.rewritten {
		return []string{fmt.Sprintf("the branch was rewritten: it no longer has commit %.12s, which this server applied", last.commit)}
	}
	base, err := policy.Parse(last.commit, last.text)
	if err != nil {
		return []string{fmt.Sprintf("it is not known whether this server's policy was edited: %v", err)}
	}
	type subject struct{ section, name string }
	edited := map[subject][]string{}
	for _, c := range policy.Compare(base, inForce).Changes {
		s := subject{c.Section, c.Name}
		edited[s] = append(edited[s], c.Key)
	}
	for _, c := range pull.Changes {
		// What is added or dropped as a whole has no key.
		if slices.ContainsFunc(edited[subject{c.Section, c.Name}], func(key string) bool { return key == c.Key || key == "" || c.Key == "" }) {
			reasons = append(reasons, "it would undo an edit that was made on this server: "+c.Text())
		}
	}
	return reasons
}

// fleetWide returns why changes that affect every node need an approval. A typing error, such as 4m for 4d, would go unseen.
func fleetWide(old, next *policy.Policy) (reasons []string) {
	if next.Lifetimes.Client < old.Lifetimes.Client || next.Lifetimes.Serving < old.Lifetimes.Serving {
		reasons = append(reasons, "with a shorter lifetime, nodes survive only a shorter outage of SPIRE")
	}
	if next.Cluster.APIServer != old.Cluster.APIServer {
		reasons = append(reasons, "every kubelet restarts to use the new API server, and no node can join unless that works")
	}
	return reasons
}

// checkApproval lets an approval outlast commits that leave the policy as it is, as in a repository with other files.
func (p Puller) checkApproval(ctx context.Context, path string, next head, approved string) error {
	err := fmt.Errorf("commit %.12s needs an approval, so nothing was changed", next.commit)
	if approved != "" {
		text, readErr := p.cache().read(ctx, approved, path)
		if readErr == nil && bytes.Equal(text, next.text) {
			p.Report("commit %s is approved", next.commit)
			return nil
		}
		err = fmt.Errorf("%w: its policy is not that of commit %.12s", err, approved)
	}
	return hint.Wrap(err, "`spirelet-server policy pull` shows what it changes; revert it in Git, or run: spirelet-server policy pull --approve %s", next.commit)
}
