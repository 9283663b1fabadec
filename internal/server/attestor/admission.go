package attestor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	// A new node takes three rounds: the lock, the other entries, and a last look.
	maxRounds     = 5
	settleTimeout = 30 * time.Second
	// maxLookups strangers wait to be looked up. Each may hold a whole proof.
	maxLookups = 128
)

var (
	errUnsettled = errors.New("the node's entries do not settle: something else keeps changing them")
	errShadowed  = errors.New("look for an entry made by hand with its SPIFFE ID")
)

// admitInTurn keeps strangers from filling the queue at SPIRE's datastore.
func (e *exchange) admitInTurn(ctx context.Context) (attest.Grant, error) {
	if e.isStranger() {
		if err := e.lookups.enter(ctx); err != nil {
			return attest.Grant{}, err
		}
		defer e.lookups.leave()
	} else if err := e.paceAdmission(ctx); err != nil {
		return attest.Grant{}, err
	}
	return e.admit(ctx)
}

// admit returns the candidate's grant, or an error that may be its refusal.
func (e *exchange) admit(ctx context.Context) (attest.Grant, error) {
	// A caller must not escape its eviction, or the last look for a tombstone, by hanging up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), settleTimeout)
	defer cancel()
	if err := e.awaitRepair(ctx); err != nil {
		return attest.Grant{}, err
	}
	p := e.policy.current()
	if err := e.readEventLog(p); err != nil {
		return attest.Grant{}, err
	}
	settle := e.settle
	if e.candidate.Machine.HostKey != "" {
		settle = e.settleInstance
	}
	decision, err := settle(ctx, p)
	e.node, e.warnings = decision.Node, decision.Warnings
	if err != nil {
		return attest.Grant{}, err
	}
	if decision.Refusal != nil {
		e.activity.Note(time.Now(), e.candidate, decision)
		return attest.Grant{}, decision.Refusal
	}
	clusterCA, err := host.ClusterCA(e.root, p.Cluster.CAFile)
	if err != nil {
		return attest.Grant{}, fmt.Errorf("%w: %w", errClusterCA, err)
	}
	e.activity.Note(time.Now(), e.candidate, decision)
	return attest.Grant{
		Node:       decision.Node,
		Addresses:  decision.Addresses,
		Roles:      decision.Roles,
		Warnings:   decision.Warnings,
		ProviderID: decision.ProviderID,
		APIServer:  p.Cluster.APIServer,
		ClusterCA:  string(clusterCA.PEM()),
		Time:       time.Now().UTC(),
	}, nil
}

// settle decides and writes until a decision needs no write. So every write
// comes after one look for a tombstone, and before another.
func (e *exchange) settle(ctx context.Context, p *policy.Policy) (admit.Decision, error) {
	machine := e.candidate.Machine
	enrolled, _ := admit.Enrolled(p, machine)
	uncertified, err := e.judgeCertificate(p)
	if err != nil {
		return admit.Decision{Node: enrolled.Name}, err
	}
	for range maxRounds {
		state, err := e.registry.ReadAbout(ctx, machine, enrolled.Name, enrolled.Identities...)
		if err != nil {
			return admit.Decision{Node: enrolled.Name}, err
		}
		d := e.withoutUnmade(admit.Decide(p, state, e.candidate).WithCertificate(p, uncertified))
		if err := e.write(ctx, d); err != nil || d.Settled() {
			return d, err
		}
	}
	return admit.Decision{Node: enrolled.Name}, errUnsettled
}

func (e *exchange) write(ctx context.Context, d admit.Decision) (err error) {
	switch {
	case d.Pin != nil && d.Repin:
		return e.registry.PutPin(ctx, *d.Pin)
	case d.Pin != nil:
		return e.registry.CreatePin(ctx, *d.Pin)
	case d.Evict:
		err = e.registry.Evict(ctx, e.candidate.Machine)
	}
	// Before the move: after it, nothing says whom to evict.
	for _, machine := range d.Displace {
		if err := e.registry.Evict(ctx, machine); err != nil {
			return err
		}
	}
	return errors.Join(err,
		e.registry.Delete(ctx, d.Delete...),
		e.registry.Update(ctx, d.Move...),
		e.create(ctx, d.Create),
		e.registry.Readdress(ctx, d.Readdress...))
}

// create fails only for a built-in role. The kubelet must not go without its
// certificates because SPIRE takes no entry for a named identity.
func (e *exchange) create(ctx context.Context, entries []registry.Entry) error {
	var builtIn, named []registry.Entry
	for _, entry := range entries {
		if entry.Role.IsBuiltIn() {
			builtIn = append(builtIn, entry)
		} else {
			named = append(named, entry)
		}
	}
	if err := e.registry.Create(ctx, builtIn...); err != nil {
		return err
	}
	for _, entry := range named {
		// SPIRE answers "already exists" for a like entry under another ID too.
		e.tried[entry.Node] = cmp.Or(e.registry.Create(ctx, entry), errShadowed)
	}
	return nil
}

// withoutUnmade gives up on each named identity that still has no entry after one try.
func (e *exchange) withoutUnmade(d admit.Decision) admit.Decision {
	for _, entry := range d.Create {
		if cause, tried := e.tried[entry.Node]; tried {
			e.log.Error("an identity is left out, because its entry cannot be made", "node", entry.Name, "identity", entry.Role, "reason", cause.Error())
			d = d.Without(entry.Node)
		}
	}
	return d
}
