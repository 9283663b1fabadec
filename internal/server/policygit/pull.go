package policygit

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/policy"
)

const fixInGit = "fix or revert it in Git; the policy in force stays until then"

// Puller pulls for the server on this host.
type Puller struct {
	Root   layout.Root
	Report func(format string, args ...any)
	// Apply is `policy apply FILE`, for a commit's file, with confirm in place of the operator.
	Apply func(ctx context.Context, file, commit string, confirm func(question string) error) error
}

// head is a valid policy at the head of the branch.
type head struct {
	commit string
	text   []byte
	policy *policy.Policy
}

func (p Puller) cache() cache { return cache(p.Root.Path(layout.PolicyGitCache)) }

// Follow makes later pulls take the policy from a source, if that has a valid one now.
func (p Puller) Follow(ctx context.Context, source Source) error {
	if err := source.check(); err != nil {
		return err
	}
	locked, err := lock(p.Root)
	if err != nil {
		return err
	}
	defer locked.Unlock()
	state, err := ReadState(p.Root)
	if errors.Is(err, versioned.ErrNewer) {
		return err
	}
	if _, err := p.fetch(ctx, source); err != nil {
		return err
	}
	if state.Signers = source.Signers; state.Source != source {
		state = State{Source: source}
	}
	return state.save(p.Root)
}

// Pull applies the head of the branch, and records how that went for Check.
// approved is empty, or a commit whose policy the operator accepts with all that it changes.
func (p Puller) Pull(ctx context.Context, approved string) error {
	if approved != "" && !commitID.MatchString(approved) {
		// Whoever can push can make two commits whose IDs begin alike.
		return fmt.Errorf("%.80q is not the whole ID of a commit, which has 40 hex digits", approved)
	}
	if _, err := ReadState(p.Root); errors.Is(err, ErrNotFollowing) {
		return hint.Wrap(err, "see `spirelet-server policy follow --help`")
	}
	locked, err := lock(p.Root)
	if err != nil {
		return err
	}
	defer locked.Unlock()
	state, err := ReadState(p.Root)
	if err != nil {
		return err
	}
	err = p.pull(ctx, &state, approved)
	state.Pulled, state.Problem, state.Remedy = time.Now().UTC(), "", ""
	if err != nil {
		state.Problem, state.Remedy = err.Error(), cmp.Or(hint.Of(err), "to try again, run: spirelet-server policy pull")
	}
	return cmp.Or(err, state.save(p.Root))
}

func (p Puller) pull(ctx context.Context, state *State, approved string) error {
	next, err := p.fetch(ctx, state.Source)
	if err != nil {
		return err
	}
	last := p.lastApplied(ctx, *state, next.commit)
	local, _ := yamlfile.ReadBytes(p.Root.Path(layout.PolicyFile)) // one that is missing or broken is replaced
	if !last.rewritten && !state.Unfinished && bytes.Equal(last.text, next.text) && bytes.Equal(local, next.text) {
		state.Applied = next.commit
		return nil
	}

	confirm := func(string) error { return p.checkApproval(ctx, state.Path, next, approved) }
	// With no policy in force there is nothing to compare, and Apply asks.
	if inForce, err := policy.LoadInForce(p.Root, func(error) {}); err == nil {
		diff := policy.Compare(inForce, next.policy)
		reasons := append(last.undone(inForce, diff), fleetWide(inForce, next.policy)...)
		for _, reason := range reasons {
			p.Report("! %s", reason)
		}
		if len(reasons) > 0 {
			if err := confirm(""); err != nil {
				for _, change := range diff.Changes { // an approval covers these too
					p.Report("%s", change)
				}
				return err
			}
		}
	}

	file := p.Root.Path(layout.PolicyGitFile)
	if _, err := atomicfile.Ensure(file, next.text, 0o600, 0o700); err != nil {
		return err
	}
	state.Unfinished = true
	if err := state.save(p.Root); err != nil {
		return err
	}
	if err := p.Apply(ctx, file, next.commit, confirm); err != nil {
		return err
	}
	state.Applied, state.Unfinished = next.commit, false
	p.Report("applied commit %s", next.commit)
	return nil
}

func (p Puller) fetch(ctx context.Context, s Source) (h head, err error) {
	if h.commit, err = p.cache().fetch(ctx, s); err != nil {
		return h, err
	}
	if s.Signers != "" {
		if err := p.cache().verify(ctx, h.commit, s.Signers); err != nil {
			return h, err
		}
	}
	if h.text, err = p.cache().read(ctx, h.commit, s.Path); err != nil {
		return h, hint.Wrap(err, fixInGit)
	}
	if h.policy, err = policy.Parse(s.Path, h.text); err != nil {
		return h, hint.Wrap(fmt.Errorf("commit %.12s: %w", h.commit, err), "%s", cmp.Or(hint.Of(err), fixInGit))
	}
	return h, nil
}
