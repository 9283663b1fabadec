package denylist

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// IsDenial reports whether an API server's error message says that the list denies the caller.
func IsDenial(message string) bool { return strings.Contains(message, layout.DenyWebhookURL) }

// Loaded reports whether a SubjectAccessReview of ProbeUser was denied by our authorizer. status.denied alone proves
// nothing, since a site's own webhook may deny users that it does not know.
func Loaded(denied bool, evaluationError string) bool { return denied && IsDenial(evaluationError) }

const (
	// MaxExpression is the most characters that Kubernetes takes in one CEL expression.
	MaxExpression = 100_000
	// MaxText is what that leaves for hashes and names. Each takes its length and three more.
	MaxText = MaxExpression - 2_000
	// MaxEntries is how many entries fit if none is ByName and each Enrolment has up to 16 characters.
	MaxEntries = 5_000
)

// Rules are the part of a list that fits an API server's expression. The slices are sorted.
type Rules struct {
	// Enrolments are denied by machine group, and Names if the certificate has no such group.
	Enrolments, Names []string
	// With Enforce, a kubeadm certificate is denied unless its node is in Excepted. Otherwise it is denied if its node is in
	// Adopted.
	Enforce           bool
	Excepted, Adopted []string
	// LeftOut is what the API servers do not deny, for lack of room.
	LeftOut LeftOut
}

// LeftOut is what does not fit.
type LeftOut struct {
	Entries []Entry
	Adopted []string
	// Enforce is left out as a whole, since it would deny every excepted node that did not fit.
	Enforce bool
}

// Any reports whether something is left out.
func (o LeftOut) Any() bool { return len(o.Entries) > 0 || len(o.Adopted) > 0 || o.Enforce }

// Literal returns text as a CEL string. CEL reads every escape that Go writes.
func Literal(text string) string { return strconv.QuoteToASCII(text) }

// Fit gives the room to revocations first, then to the other entries, Enforce and Adopted.
// Among entries, those whose certificates last longest go first.
func (l List) Fit() (rules Rules) {
	room := MaxText
	take := func(texts ...string) bool {
		size := 0
		for _, text := range texts {
			size += len(Literal(text)) + len(",")
		}
		if size > room {
			return false
		}
		room -= size
		return true
	}

	named := map[string]bool{}
	for _, entry := range slices.SortedStableFunc(slices.Values(l.Entries), byUrgency) {
		var enrolment, name []string
		if entry.Enrolment != "" {
			enrolment = []string{entry.Enrolment}
		}
		if entry.ByName && !named[entry.Node] {
			name = []string{entry.Node}
		}
		if !take(slices.Concat(enrolment, name)...) {
			rules.LeftOut.Entries = append(rules.LeftOut.Entries, entry)
			continue
		}
		rules.Enrolments, rules.Names = append(rules.Enrolments, enrolment...), append(rules.Names, name...)
		named[entry.Node] = named[entry.Node] || entry.ByName
	}
	rules.Enrolments, rules.Names = sortedSet(rules.Enrolments), sortedSet(rules.Names)

	adopted := sortedSet(l.Adopted)
	if l.Enforce {
		excepted := slices.DeleteFunc(sortedSet(l.Excepted), func(name string) bool {
			_, found := slices.BinarySearch(adopted, name)
			return found
		})
		if take(excepted...) {
			rules.Enforce, rules.Excepted = true, excepted
			return rules
		}
		rules.LeftOut.Enforce = true
	}
	for _, name := range adopted {
		switch {
		case named[name]:
		case take(name):
			rules.Adopted = append(rules.Adopted, name)
		default:
			rules.LeftOut.Adopted = append(rules.LeftOut.Adopted, name)
		}
	}
	return rules
}

func byUrgency(a, b Entry) int {
	rank := func(e Entry) int {
		if e.Reason == Revoked {
			return 0
		}
		return 1
	}
	return cmp.Or(cmp.Compare(rank(a), rank(b)), b.Until.Compare(a.Until))
}

func sortedSet(texts []string) []string { return slices.Compact(slices.Sorted(slices.Values(texts))) }
