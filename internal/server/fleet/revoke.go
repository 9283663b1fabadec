package fleet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// reservationMargin covers certificates that SPIRE issues before a revocation reaches its cache.
const reservationMargin = 30 * time.Second

// Revoke locks a node's machine out of SPIRE and of the cluster. It does all
// that it can, and its error says what is left. With force it also denies a
// name for which SPIRE knows no machine.
func (f *Fleet) Revoke(ctx context.Context, name string, force bool) error {
	p, err := f.policyInForce()
	if err != nil {
		return err
	}
	state, spireErr := f.registry.Read(ctx)
	machine, known := findMachine(p, state, name)
	if !known && !force {
		return hint.Wrap(errors.Join(fmt.Errorf("no node is called %s", name), spireErr),
			"`spirelet-server nodes` lists them; for a name that was pruned or renamed, or a node on a token, pass --force")
	}
	if own := state.EntriesOf(machine); known && len(own) > 0 && len(state.Named(name)) == 0 {
		return hint.Wrap(fmt.Errorf("the machine that the policy calls %s has its certificates as %s", name, own[0].Name), "run `spirelet-server revoke %s`", own[0].Name)
	}
	f.warnAboutPrivileges(p, state, name)
	if err := f.Confirm(fmt.Sprintf("Revoke %s (%s), and delete its Node and pods?", name, describe(machine))); err != nil {
		return err
	}

	var left []error
	step := func(done, undone string, err error) {
		if err != nil {
			left = append(left, fmt.Errorf("left: %s: %w", undone, err))
		} else {
			f.Report("%s", done)
		}
	}
	reservation := newReservation(p, state, name, machine, time.Now())
	if spireErr == nil {
		spireErr = revokeInSPIRE(ctx, f.registry, state, reservation)
	}
	done := "the name is reserved until " + reservation.Until.UTC().Format(time.RFC3339) + ", or for as long as it is in the policy's reservedNames"
	if machine != (identity.Machine{}) {
		done = "the machine can no longer attest, and " + done
	}
	step(done, "the machine may still attest and get certificates", spireErr)
	if spireErr == nil {
		step("this server's disk has a copy of the revocation", "the revocation would be lost with the datastore", registry.SaveRecords(ctx, f.root, f.registry))
	}
	if isInstance(machine) {
		f.Warn("also delete the VM: once `prune` has released the name, a server restored from an older backup could let it back in")
	} else if _, enrolled := admit.Enrolled(p, machine); enrolled {
		f.Warn("also delete its row from the policy: once `prune` has released the name, a server restored from an older backup would let it back in")
	}

	const canWrite, canRead = "its certificates can still write to the cluster", "its Node and pods remain, so it can read their Secrets"
	if client, err := cluster.Connect(f.kubeconfig); err != nil {
		step("", canWrite+"; "+canRead, err)
	} else {
		step("the cluster denies every write by "+name, canWrite, client.Deny(ctx, name, machine))
		if held, err := client.FreeRestartLock(ctx, name); held || err != nil {
			step("the API servers' restart lock, which it held, is free", "it may hold the API servers' restart lock", err)
		}
		found := func(c cluster.Credential) { f.Report("its pods had the %s", c) }
		step("its Node and pods are deleted, which ends their service account tokens", canRead, client.DeleteNode(ctx, name, found, f.Warn))
	}
	if len(left) > 0 {
		return hint.Wrap(errors.Join(slices.Insert(left, 0, fmt.Errorf("%s is only partly revoked", name))...),
			"fix the cause, and run `spirelet-server revoke %s` again before you rotate a Secret", name)
	}
	f.Report("restart every API server, and only then rotate the Secrets that its pods had: a watch that the machine has open would get the new values")
	f.Report("until %s its certificates can still read what every node can; if your RBAC lets nodes read a Secret, do both after that time",
		reservation.Until.UTC().Format(time.RFC3339))
	return nil
}

// findMachine returns the machine that has, or last had, certificates with a name.
// The policy comes last: it may already name the machine's replacement.
func findMachine(p *policy.Policy, state *registry.State, name string) (identity.Machine, bool) {
	for _, entry := range state.Named(name) {
		if entry.Machine != (identity.Machine{}) {
			return entry.Machine, true
		}
	}
	if reservation, ok := state.Reservations[name]; ok {
		return withKey(state, reservation.Machine), true
	}
	if node, ok := p.NodeByName(name); ok {
		return admit.Machine(node), true
	}
	for _, pin := range state.Pins {
		if pin.Node == name {
			return pin.Machine, true
		}
	}
	return identity.Machine{}, false
}

// newReservation lasts as long as any certificate with that name can.
func newReservation(p *policy.Policy, state *registry.State, name string, machine identity.Machine, now time.Time) registry.NameReservation {
	if reservation, ok := state.Reservations[name]; ok && len(state.Named(name)) == 0 {
		reservation.Machine = machine
		return reservation // nothing was issued since
	}
	return registry.NameReservation{Node: name, Machine: machine, Until: lastExpiry(p, state, name, now)}
}

// lastExpiry is when a certificate with that name expires, if it is issued now.
func lastExpiry(p *policy.Policy, state *registry.State, name string, now time.Time) time.Time {
	longest := max(p.Lifetimes.Client, p.Lifetimes.Serving, state.IssuedUntil.Sub(now))
	for _, entry := range state.Named(name) {
		longest = max(longest, entry.Lifetime)
	}
	return now.Add(longest + reservationMargin)
}

// revokeInSPIRE writes the tombstone first, so that nothing it deletes can come back.
func revokeInSPIRE(ctx context.Context, r *registry.Registry, state *registry.State, reservation registry.NameReservation) error {
	if reservation.Machine == (identity.Machine{}) {
		return r.PutReservation(ctx, reservation)
	}
	if !state.Revoked(reservation.Machine) {
		if err := r.PutTombstone(ctx, registry.Tombstone{Machine: reservation.Machine, Node: reservation.Node, Time: time.Now()}); err != nil {
			return err
		}
	}
	if err := r.PutReservation(ctx, reservation); err != nil {
		return err
	}
	// Read again: it may have attested while the operator was asked.
	state, err := r.ReadAbout(ctx, reservation.Machine, reservation.Node)
	if err != nil {
		return err
	}
	return errors.Join(
		r.Evict(ctx, reservation.Machine),
		r.Delete(ctx, slices.Concat(state.Named(reservation.Node), state.EntriesOf(reservation.Machine))...))
}
