package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// DefaultTimeout covers one API server's restart several times.
const DefaultTimeout = 5 * time.Minute

const hasPods = "its Node and pods remain"

// ShutOut returns these before it changes anything.
var (
	ErrOtherMachine = errors.New("the name now belongs to another machine")
	ErrControlPlane = errors.New("it is a control-plane host")
	ErrReadmitted   = errors.New("the machine is no longer revoked")
)

// Revocation is a request to shut machines out. They share one round of restarts.
type Revocation struct {
	Nodes []Target
	// By is who asked, and Reason why. Both go into the audit log.
	By, Reason string
	// Force allows a control-plane host.
	Force bool
	// Resume finishes a revocation, and begins none.
	Resume bool
	// Timeout is how long to wait for the next API server to restart. Zero means DefaultTimeout.
	Timeout time.Duration
}

// Target is a machine under its name. Machine is zero for a name that SPIRE knows no machine by.
type Target struct {
	Node    string
	Machine identity.Machine
}

// StepKind names a step of a revocation.
type StepKind string

// The steps, in their order. Secrets are safe to rotate once all have succeeded.
const (
	// StepLockedOut: the machine can no longer attest.
	StepLockedOut StepKind = "LockedOut"
	// StepSaved: this server's disk has the revocation.
	StepSaved StepKind = "Saved"
	// StepWritesDenied: the list is published, and the admission policies are in force.
	StepWritesDenied StepKind = "WritesDenied"
	// StepReadsDenied: every API server has loaded the list.
	StepReadsDenied StepKind = "ReadsDenied"
	// StepNodeDeleted: the Node and its pods are gone, and it does not hold the restart lock.
	StepNodeDeleted StepKind = "NodeDeleted"
	// StepConnectionsClosed: every API server has restarted since.
	StepConnectionsClosed StepKind = "ConnectionsClosed"
)

// These come between the steps, and never have an error.
const (
	// StepCredentials has the Credentials of pods that are about to be deleted.
	StepCredentials StepKind = "Credentials"
	StepProgress    StepKind = "Progress"
	StepWarning     StepKind = "Warning"
)

// Step is the outcome of one step.
type Step struct {
	Kind StepKind
	// Message says what is done or, with Err, what is left.
	Message     string
	Err         error
	Credentials []cluster.Credential
}

// ShutOut locks machines out of SPIRE and of the cluster, and asks nothing. It does all that it can, reports each
// step, and returns what is left. It can be repeated, and takes a minute or two for each API server.
func ShutOut(ctx context.Context, r *registry.Registry, client *cluster.Client, request Revocation, report func(Step)) error {
	p, err := policy.LoadInForce(r.Root(), func(error) {}) // the server reports a broken file
	if err != nil {
		return err
	}
	state, err := r.Read(ctx)
	if err != nil {
		return err
	}
	s := shutOut{registry: r, client: client, policy: p, before: state, request: request, report: report}
	for _, t := range request.Nodes {
		_, reserved := state.Reservations[t.Node]
		switch revoked := state.Revoked(t.Machine) || t.Machine == (identity.Machine{}) && reserved; {
		case request.Resume && !revoked:
			return fmt.Errorf("%s: %w", t.Node, ErrReadmitted)
		case !revoked && denial.PassedOn(state, t.Node, t.Machine):
			return fmt.Errorf("%s: %w", t.Node, ErrOtherMachine)
		}
	}
	// No operator is asked here, so it fails unless the cluster says which Nodes are control-plane hosts.
	if s.controlPlane, err = client.ControlPlaneNodes(ctx); err != nil {
		return err
	}
	if err := s.checkControlPlane(ctx); err != nil {
		return err
	}
	_, err = s.run(ctx)
	return err
}

// shutOut is one run of a Revocation.
type shutOut struct {
	registry *registry.Registry
	// client is nil if there is a clusterErr.
	client     *cluster.Client
	clusterErr error
	policy     *policy.Policy
	// before is what SPIRE had before the run. It is empty if SPIRE was down.
	before  *registry.State
	request Revocation
	report  func(Step)

	controlPlane []string
	// left has an error for each step that failed.
	left []error
}

// lockout is the result of SPIRE's part of a run.
type lockout struct {
	// stored is set if SPIRE has the revocations.
	stored bool
	// names are those that the revoked machines still have.
	names []string
	// passedOn are the names that other machines have by now. Their Nodes and pods stay.
	passedOn []string
}

func (s *shutOut) checkControlPlane(ctx context.Context) error {
	if s.request.Force {
		return nil
	}
	if s.controlPlane == nil && s.client != nil {
		s.controlPlane, _ = s.client.ControlPlaneNodes(ctx) // SPIRE's part must work without the cluster
	}
	for _, t := range s.request.Nodes {
		if !s.before.Revoked(t.Machine) && isControlPlane(s.policy, s.before, s.controlPlane, t) {
			return fmt.Errorf("%s: %w", t.Node, ErrControlPlane)
		}
	}
	return nil
}

func isControlPlane(p *policy.Policy, state *registry.State, labelled []string, t Target) bool {
	row, _ := admit.Enrolled(p, t.Machine)
	return row.ControlPlane || isInstance(t.Machine) && state.Standings[t.Machine.Instance()].ControlPlane || slices.Contains(labelled, t.Node)
}

// step reports an outcome, and whether it is a success.
func (s *shutOut) step(kind StepKind, done, undone string, err error) bool {
	if err != nil {
		s.left, done = append(s.left, fmt.Errorf("left: %s: %w", undone, err)), undone
	}
	s.report(Step{Kind: kind, Message: done, Err: err})
	return err == nil
}

func (s *shutOut) note(kind StepKind) cluster.Report {
	return func(format string, args ...any) { s.report(Step{Kind: kind, Message: fmt.Sprintf(format, args...)}) }
}

func (s *shutOut) run(ctx context.Context) (lockout, error) {
	const canWrite, canRead = "its certificates can still write to the cluster", "its certificates can still read"
	const staysOpen = "a watch that it has open would get the new value of a Secret"
	locked := s.lockOut(ctx)
	if s.client == nil {
		s.step(StepWritesDenied, "", canWrite+", and read; "+hasPods, s.clusterErr)
		return locked, errors.Join(s.left...)
	}

	list, err := s.denyWrites(ctx, locked)
	s.step(StepWritesDenied, "the cluster denies every write by its certificates", canWrite, err)
	if list.Serial == 0 {
		s.step(StepReadsDenied, "", canRead, errors.New("the deny list was not published"))
		s.deleteNodes(ctx, locked)
		return locked, errors.Join(s.left...)
	}
	servers := s.client.WatchAPIServers()
	err = errors.Join(s.checkListed(ctx, list), servers.AwaitLoaded(ctx, list.Serial, s.timeout()))
	s.step(StepReadsDenied, "every API server denies its certificates, reads too", canRead, err)
	s.deleteNodes(ctx, locked)

	if err := s.client.AllowRestarts(ctx, s.note(StepProgress)); err != nil {
		s.note(StepWarning)("%v", err)
	}
	err = servers.AwaitClosed(ctx, list.CloseFrom, s.timeout(), s.note(StepProgress))
	s.step(StepConnectionsClosed, "every API server has restarted since, so its connections are closed", staysOpen, err)
	return locked, errors.Join(s.left...)
}

func (s *shutOut) timeout() time.Duration { return cmp.Or(s.request.Timeout, DefaultTimeout) }

// lockOut does SPIRE's part.
func (s *shutOut) lockOut(ctx context.Context) (locked lockout) {
	var faults []error
	message := "the machine can no longer attest"
	for _, t := range s.request.Nodes {
		state, err := s.registry.ReadAbout(ctx, t.Machine, t.Node)
		if err != nil {
			state = s.before // the name may be a successor's, whose Node must stay
		}
		if denial.PassedOn(state, t.Node, t.Machine) {
			locked.passedOn = append(locked.passedOn, t.Node)
		} else {
			locked.names = append(locked.names, t.Node)
		}
		if err != nil {
			faults = append(faults, err)
			continue
		}
		until, err := denial.Revoke(ctx, s.registry, s.policy, denial.Revocation{Node: t.Node, Machine: t.Machine, By: s.request.By, Reason: s.request.Reason})
		if faults = append(faults, err); t.Machine == (identity.Machine{}) && len(s.request.Nodes) == 1 {
			message = "SPIRE knows no machine by that name"
		}
		if !until.IsZero() {
			message += fmt.Sprintf("; the name %s is reserved until %s, since certificates without a machine group may have it", t.Node, until.UTC().Format(time.RFC3339))
		}
	}
	locked.stored = s.step(StepLockedOut, message, "the machine may still attest and get certificates", errors.Join(faults...))
	if !locked.stored {
		return locked
	}
	s.step(StepSaved, "this server's disk has a copy of the revocation", "the revocation would be lost with the datastore", registry.SaveRecords(ctx, s.registry.Root(), s.registry))
	return locked
}

// denyWrites returns the list, if the cluster has it. Without SPIRE it denies the names, which the server takes over when it is back.
func (s *shutOut) denyWrites(ctx context.Context, locked lockout) (denylist.List, error) {
	if !locked.stored {
		var err error
		for _, name := range locked.names {
			err = errors.Join(err, s.client.Deny(ctx, name))
		}
		return denylist.List{}, errors.Join(err, registry.NoteRestore(s.registry.Root()))
	}
	list, err := denial.PublishDenials(ctx, s.registry, s.client)
	if err != nil {
		return denylist.List{}, err
	}
	return list, s.client.AwaitRevocation(ctx, list.CloseFrom)
}

// checkListed returns an error if some of the machines' certificates work in spite of the list.
func (s *shutOut) checkListed(ctx context.Context, list denylist.List) error {
	state, err := s.registry.ReadRecords(ctx)
	if err != nil {
		return err
	}
	rules := list.Fit()
	var faults []error
	for _, t := range s.request.Nodes {
		for _, d := range state.Denials() {
			if d.Reason != denylist.Revoked || !d.InForce() || d.Node != t.Node {
				continue
			}
			if d.Machine != (identity.Machine{}) && !slices.Contains(rules.Enrolments, d.Enrolment) || d.ByName && !slices.Contains(rules.Names, d.Node) {
				faults = append(faults, fmt.Errorf("the deny list has no room for %s until other revocations expire", t.Node))
			}
			for _, role := range s.policy.Grantable(t.Node) {
				if why := undeniable(s.policy, identity.Node{Name: t.Node, Role: role}); why != "" {
					faults = append(faults, fmt.Errorf("the identity %s of %s %s, so it works until %s or until you replace the root",
						role, t.Node, why, d.Until.UTC().Format(time.RFC3339)))
				}
			}
		}
	}
	return errors.Join(faults...)
}

// undeniable says why the list does not stop a named identity, or returns "".
func undeniable(p *policy.Policy, node identity.Node) string {
	switch granted, _ := p.Granted(node); {
	case slices.Contains(granted.Groups, "system:masters"):
		return "is in system:masters, which no authorizer can deny"
	case granted.EtcdClient:
		return "is a client of etcd, which has every Secret and no deny list"
	}
	return ""
}

func (s *shutOut) deleteNodes(ctx context.Context, locked lockout) {
	found := func(all []cluster.Credential) { s.report(Step{Kind: StepCredentials, Credentials: all}) }
	var err error
	for _, name := range locked.passedOn {
		all, failure := s.client.NodeCredentials(ctx, name, s.note(StepWarning))
		err = errors.Join(err, failure)
		found(all)
	}
	for _, name := range locked.names {
		held, lockErr := s.client.FreeRestartLock(ctx, name)
		if held && lockErr == nil {
			s.note(StepProgress)("the API servers' restart lock, which it held, is free")
		}
		err = errors.Join(err, lockErr, s.client.DeleteNode(ctx, name, found, s.note(StepWarning)))
	}
	done := "its Node and pods are deleted, which ends their service account tokens"
	if len(locked.names) == 0 {
		done = "the Node and its pods stay, since another machine has the name"
	}
	s.step(StepNodeDeleted, done, hasPods, err)
}
