package denial

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// maxJSON leaves room in signed.MaxSize for base64 and the signer's chain.
const maxJSON = (signed.MaxSize - 32<<10) * 3 / 4

// build makes the list, without its serial. It depends on the records alone, and not on the clock.
func build(state *registry.State) desiredState {
	desired := desiredState{reserved: slices.Sorted(maps.Keys(state.Reservations)), enforcement: state.Enforcement}
	list := &desired.list
	byName, seen := map[string]bool{}, map[denylist.Entry]bool{}
	for _, d := range state.Denials() {
		list.CloseFrom = max(list.CloseFrom, d.CloseFrom)
		// Once they have lapsed, all the enrolments of one revocation have the same entry.
		if entry, listed := entryOf(state, d); listed && !seen[entry] {
			list.Entries, seen[entry] = append(list.Entries, entry), true
			byName[entry.Node] = byName[entry.Node] || entry.ByName
		}
	}
	for _, name := range desired.reserved {
		if !byName[name] {
			list.Entries = append(list.Entries, denylist.Entry{Reason: denylist.Revoked, Node: name, ByName: true, Until: state.Reservations[name].Until})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(state.Kubeadm)) {
		switch state.Kubeadm[name].Rule {
		case registry.KubeadmDefault:
		case registry.KubeadmExcepted, registry.KubeadmLeft:
			list.Excepted, desired.mayRequest = append(list.Excepted, name), append(desired.mayRequest, identity.NodeUserPrefix+name)
		case registry.KubeadmTolerated:
			list.Excepted = append(list.Excepted, name)
		default:
			list.Adopted = append(list.Adopted, name)
		}
	}
	if e := state.Enforcement; e != nil {
		// An excepted token joins nodes under any name, and they must work.
		list.Enforce, desired.mayRequest = e.On && len(e.Tokens) == 0, append(desired.mayRequest, e.Tokens...)
	}
	shrink(list)
	return desired
}

// stillRevoked reports whether a denial is that of a revocation which has not been undone.
func stillRevoked(state *registry.State, d registry.Denial) bool {
	if d.Machine == (identity.Machine{}) {
		_, reserved := state.Reservations[d.Node]
		return d.Reason == denylist.Revoked && reserved && !d.Lapsed
	}
	tombstone, revoked := state.Tombstones[d.Machine.Instance()]
	return d.Reason == denylist.Revoked && revoked && tombstone.Time.Equal(d.Since)
}

func entryOf(state *registry.State, d registry.Denial) (entry denylist.Entry, listed bool) {
	entry = denylist.Entry{Reason: d.Reason, Node: d.Node}
	known := d.Machine != identity.Machine{}
	if d.InForce() {
		if entry.ByName, entry.Until = d.ByName, d.Until; known {
			entry.Enrolment = d.Enrolment
		}
	}
	switch revoked := stillRevoked(state, d); {
	case revoked && known:
		entry.Machine, entry.Time = d.Machine.String(), d.Since
	case !revoked && d.Reason == denylist.Revoked:
		entry.Reason = denylist.Replaced // it was readmitted, and has another enrolment
	}
	return entry, denies(entry) || entry.Machine != ""
}

func denies(e denylist.Entry) bool { return e.ByName || e.Enrolment != "" }

// shrink makes a list fit a ConfigMap. It keeps revocations first, and the latest of each kind.
// It never drops an exception, since that would cut a node off.
func shrink(list *denylist.List) {
	if len(encode(list)) <= maxJSON {
		return
	}
	if list.Fit().Enforce {
		list.Adopted = nil // Enforce denies them too
	} else {
		list.Adopted = list.Fit().Adopted
	}
	rank := func(e denylist.Entry) int {
		switch {
		case !denies(e):
			return 2
		case e.Reason != denylist.Revoked:
			return 1
		}
		return 0
	}
	entries := slices.SortedStableFunc(slices.Values(list.Entries), func(a, b denylist.Entry) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), b.Until.Compare(a.Until), b.Time.Compare(a.Time))
	})
	list.Entries = nil
	room := maxJSON - len(encode(list))
	for _, entry := range entries {
		if room -= len(encode(entry)) + len(","); room >= 0 {
			list.Entries = append(list.Entries, entry)
		} else if denies(entry) {
			list.Omitted++
		}
	}
}

func encode[T *denylist.List | denylist.Entry](value T) []byte {
	text, _ := json.Marshal(value) // its times were read from JSON, and no other field can fail
	return text
}

func digestOf(list denylist.List) string {
	list.Serial = 0
	return fmt.Sprintf("%.16x", sha256.Sum256(encode(&list)))
}

// revocation names one time that a machine was revoked.
type revocation struct {
	machine identity.Machine
	unix    int64
}

// revocationsIn returns every revocation in the records, also those that were undone.
func revocationsIn(state *registry.State) map[revocation]bool {
	known := map[revocation]bool{}
	for _, d := range state.Denials() {
		if d.Reason == denylist.Revoked {
			known[revocation{d.Machine.Instance(), d.Since.Unix()}] = true
		}
	}
	return known
}

// missingDenials returns a denial for each tombstone that has none. The first release wrote it, or a revocation was cut short.
func missingDenials(state *registry.State, now time.Time) (missing []registry.Denial) {
	known := revocationsIn(state)
	for instance, t := range state.Tombstones {
		if known[revocation{instance, t.Time.Unix()}] {
			continue
		}
		machine := state.WithKey(instance)
		d := registry.Denial{
			Enrolment: state.Enrolment(machine, t.Node), Reason: denylist.Revoked, Machine: machine, Node: t.Node,
			Since: t.Time, Until: t.Time.Add(policy.MaxLifetime + registry.IssueMargin),
		}
		// A new tombstone may be that of a running revocation. It denies by name, which this denial must not overwrite.
		d.ByName = now.Sub(t.Time).Abs() < time.Minute
		if reservation, ok := state.Reservations[t.Node]; ok && reservation.Machine == instance && reservation.Until.After(now) {
			d.ByName, d.Until = true, reservation.Until
		}
		missing = append(missing, d)
	}
	return missing
}

// withoutCloseFrom returns the revocations that have no CloseFrom yet, with serial as theirs. The caller stores
// them only if the list with that serial has them, so every list with such a CloseFrom has them too.
func withoutCloseFrom(state *registry.State, serial uint64) (denials []registry.Denial) {
	for _, d := range state.Denials() {
		if d.Reason == denylist.Revoked && d.InForce() && d.CloseFrom == 0 {
			d.CloseFrom = serial
			denials = append(denials, d)
		}
	}
	return denials
}
