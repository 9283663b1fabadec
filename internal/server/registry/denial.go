package registry

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

const (
	denialKind = "denied"
	uptimeKind = "uptime"
	uptimeKey  = "total"

	// Dormant is the Reason of a Denial that denies nothing yet. It remembers certificates
	// that the entries no longer show, in case their name passes on or their machine is revoked.
	Dormant denylist.Reason = "dormant"

	// IssueMargin covers certificates that SPIRE issues before a change reaches its cache.
	IssueMargin = 30 * time.Second
	// MaxUptimeStep is the most by which State.Uptime may grow at once.
	MaxUptimeStep = 10 * time.Minute
	// longestDenial outlasts any lifetime that a policy allows.
	longestDenial = 8 * 24 * time.Hour
)

// Denial records why and until when the certificates of one enrolment are refused. An enrolment has at most one for each reason.
type Denial struct {
	Enrolment string
	Reason    denylist.Reason
	// Machine is zero if only the name is known.
	Machine identity.Machine
	Node    string
	// ByName is set if some of the certificates may lack the machine group.
	ByName bool
	// Since is, for a revocation, the time of its Tombstone. Until is when the last certificate expires.
	Since, Until time.Time
	// Uptime is the State.Uptime by which that has happened, whatever the clock says. PutDenials sets it if it is zero.
	Uptime time.Duration
	// Lapsed is set once both have passed. The record then only keeps Enrolment from being used again.
	Lapsed bool
	// CloseFrom is, for a revocation, the serial of a list that had it.
	CloseFrom uint64

	written time.Time
}

type denialKey struct {
	enrolment string
	reason    denylist.Reason
}

func (d Denial) key() string { return d.Enrolment + "/" + string(d.Reason) }

// As returns the denial with another reason.
func (d Denial) As(reason denylist.Reason) Denial {
	d.Reason = reason
	return d
}

// InForce reports whether the cluster must refuse the certificates.
func (d Denial) InForce() bool { return d.Reason != Dormant && !d.Lapsed }

// Final reports whether the enrolment is over, so that its machine would get another.
func (d Denial) Final() bool { return d.Reason != Dormant && d.Reason != denylist.Gone }

func decodeDenial(key string, body recordBody) Denial {
	enrolment, reason, _ := strings.Cut(key, "/")
	return Denial{
		Enrolment: enrolment, Reason: denylist.Reason(reason), Machine: identity.Machine{Kind: body.Kind, ID: body.Machine, HostKey: body.HostKey}, Node: body.Node,
		ByName: body.ByName, Since: body.Since, Until: body.Until, Uptime: time.Duration(body.Uptime) * time.Second, Lapsed: body.Lapsed,
		CloseFrom: body.CloseFrom, written: body.Time,
	}
}

// AddDenials adds to the state, and not to SPIRE.
func (s *State) AddDenials(denials ...Denial) {
	for _, d := range denials {
		s.denials[denialKey{d.Enrolment, d.Reason}] = d
	}
}

// Denial returns an enrolment's denial for one reason.
func (s *State) Denial(enrolment string, reason denylist.Reason) (Denial, bool) {
	d, ok := s.denials[denialKey{enrolment, reason}]
	return d, ok
}

// Denials returns them all, in a fixed order.
func (s *State) Denials() []Denial {
	return slices.SortedFunc(maps.Values(s.denials), func(a, b Denial) int {
		return cmp.Or(cmp.Compare(a.Enrolment, b.Enrolment), cmp.Compare(a.Reason, b.Reason))
	})
}

// Enrolment returns the hash for the certificates that a machine gets under a name: its first that is not over.
func (s *State) Enrolment(machine identity.Machine, name string) string {
	for count := 0; ; count++ {
		enrolment := machine.Enrolment(name, count)
		over := func(reason denylist.Reason) bool { _, ok := s.Denial(enrolment, reason); return ok }
		if !over(denylist.Revoked) && !over(denylist.Retired) && !over(denylist.Replaced) {
			return enrolment
		}
	}
}

// Dormant returns the denial to store before a machine's entries with a name are deleted, moved or
// given their machine group. It leaves out the serving certificate, which no API server accepts.
func (s *State) Dormant(machine identity.Machine, name string, now time.Time) Denial {
	enrolment := s.Enrolment(machine, name)
	old, _ := s.Denial(enrolment, Dormant)
	d := Denial{Enrolment: enrolment, Reason: Dormant, Machine: machine, Node: name, ByName: old.ByName, Since: now, Until: old.Until, written: old.written}
	for _, e := range s.Named(name) {
		if e.Machine == machine && e.Role.IsClient() {
			d.ByName = d.ByName || e.Enrolment == ""
			d.Until = later(d.Until, now.Add(e.Lifetime+IssueMargin))
		}
	}
	return d
}

// DormantFor is Dormant for a machine that has lost its entries, and most likely had these.
func (s *State) DormantFor(lost []Entry, now time.Time) Denial {
	d := s.Dormant(lost[0].Machine, lost[0].Name, now)
	for _, e := range lost {
		if e.Role.IsClient() {
			d.Until = later(d.Until, now.Add(e.Lifetime+IssueMargin))
		}
	}
	return d
}

// PutDenials writes over denials. One with another reason replaces its enrolment's Dormant one.
func (r *Registry) PutDenials(ctx context.Context, denials ...Denial) error {
	return r.writeDenials(ctx, r.put, denials)
}

// CreateDenials is PutDenials, but leaves those that exist as they are.
func (r *Registry) CreateDenials(ctx context.Context, denials ...Denial) error {
	return r.writeDenials(ctx, r.create, denials)
}

func (r *Registry) writeDenials(ctx context.Context, write func(context.Context, ...*types.Entry) error, denials []Denial) error {
	if len(denials) == 0 {
		return nil
	}
	clocks, err := r.readSelected(ctx, recordSelector(issuedKind, issuedKey), recordSelector(uptimeKind, uptimeKey))
	if err != nil {
		return err
	}
	var records []*types.Entry
	var replaced []string
	for _, d := range denials {
		if d.Uptime == 0 && !d.Lapsed {
			d.Until = later(d.Until, clocks.IssuedUntil.Add(IssueMargin))
			d.Uptime = clocks.Uptime + min(max(d.Until.Sub(d.Since), 0), longestDenial) + MaxUptimeStep
		}
		record, err := r.record(denialKind, d.key(), recordBody{
			Node: d.Node, Kind: d.Machine.Kind, Machine: d.Machine.ID, HostKey: d.Machine.HostKey, Time: after(d.written), ByName: d.ByName,
			Since: d.Since.UTC().Truncate(time.Second), Until: d.Until.UTC().Truncate(time.Second),
			Uptime: int64(d.Uptime / time.Second), Lapsed: d.Lapsed, CloseFrom: d.CloseFrom,
		})
		if err != nil {
			return err
		}
		// An attestation finds it by its machine or by its name. A name has no slash, so the two differ.
		record.Selectors = []*types.Selector{recordSelector(denialKind, d.Machine.String()), recordSelector(denialKind, d.Node)}
		if records = append(records, record); d.Reason != Dormant {
			replaced = append(replaced, entryID(denialKind, d.As(Dormant).key()))
		}
	}
	if err := write(ctx, records...); err != nil || len(replaced) == 0 {
		return err
	}
	return r.outdateList(ctx, r.delete(ctx, replaced...))
}

// DeleteDenials removes denials. An absent one is no error.
func (r *Registry) DeleteDenials(ctx context.Context, denials ...Denial) error {
	ids := make([]string, len(denials))
	for i, d := range denials {
		ids[i] = entryID(denialKind, d.key())
	}
	if err := r.delete(ctx, ids...); err != nil || !slices.ContainsFunc(denials, Denial.InForce) {
		return err
	}
	return r.outdateList(ctx, nil)
}

// PutUptime sets State.Uptime. It is stored as a time, so that Merge keeps the greater.
func (r *Registry) PutUptime(ctx context.Context, uptime time.Duration) error {
	return r.putRecord(ctx, uptimeKind, uptimeKey, recordBody{Time: time.Unix(0, 0).Add(uptime)})
}
