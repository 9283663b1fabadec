package clustersync

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// lostFactWindow is how long the brake counts a Node that lost one of factLabels. Nodes attest
// one by one, so a mistake that takes the label from all of them shows only over time.
const lostFactWindow = time.Hour

// brake keeps a mistake from becoming an outage. It holds harmful changes while their cause would
// affect more than a tenth of the Nodes, or more than one, and while the servers' policies differ.
type brake struct {
	// lostFact has the time at which each Node last lost one of factLabels.
	lostFact map[string]time.Time
}

// nodePlan has the changes that Nodes need, by each Node's name, and what the brake judges them by.
type nodePlan struct {
	nodes   int
	changes map[string][]change
	// failingBoot counts the Nodes that fail an enforced profile, tainted or not.
	failingBoot int
	// disagreement is from peers.disagreement.
	disagreement string
}

// holds returns a sentence for each cause whose harmful changes must wait.
func (b *brake) holds(s nodePlan, now time.Time) map[cause]string {
	maps.DeleteFunc(b.lostFact, func(_ string, at time.Time) bool { return now.Sub(at) > lostFactWindow })
	limit, holds := max(1, s.nodes/10), map[cause]string{}
	for _, why := range causes {
		pending := harmed(s.changes, why)
		affected := len(pending)
		if why == byBoot {
			affected = s.failingBoot
		} else if why == byFacts {
			affected = len(b.lostFact) + len(slices.DeleteFunc(slices.Clone(pending), func(name string) bool { return !b.lostFact[name].IsZero() }))
		}
		switch {
		case len(pending) == 0:
		case s.disagreement != "":
			holds[why] = s.disagreement
		case affected > limit:
			holds[why] = fmt.Sprintf("more than %d of the cluster's Nodes would be affected (cause: %s)", limit, why)
		}
	}
	return holds
}

// note records changes that were made.
func (b *brake) note(name string, changes []change, now time.Time) {
	if slices.ContainsFunc(changes, func(c change) bool { return c.harmful && c.cause == byFacts }) {
		b.lostFact[name] = now
	}
}

// harmed returns the sorted names of the Nodes that have a harmful change with that cause.
func harmed(changes map[string][]change, why cause) (names []string) {
	for name, own := range changes {
		if slices.ContainsFunc(own, func(c change) bool { return c.harmful && c.cause == why }) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// split separates the changes that may be made from those that the brake holds. An unrecorded change that is not held is left out.
func split(changes []change, holds map[cause]string) (allowed, held []change) {
	for _, c := range changes {
		if c.harmful && holds[c.cause] != "" {
			held = append(held, c)
		} else if !c.unrecorded {
			allowed = append(allowed, c)
		}
	}
	return allowed, held
}
