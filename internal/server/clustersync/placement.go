package clustersync

import (
	"maps"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/pkg/attest"
)

// The labels that state verified facts. NodeRestriction keeps a kubelet from writing this prefix.
const (
	factPrefix       = "node-restriction.kubernetes.io/spirelet-"
	evidenceLabel    = factPrefix + "evidence"
	secureBootLabel  = factPrefix + "secure-boot"
	bootProfileLabel = factPrefix + "boot-profile"
)

var (
	factLabels = []string{evidenceLabel, secureBootLabel, bootProfileLabel}
	bootTaint  = attest.Taint{Key: "spirelet/boot-profile", Value: "failed", Effect: "NoSchedule"}
)

// target is the labels and taints that a Node should have. With the zero value, it has none of ours.
type target struct {
	policy.Placement
	facts     map[string]string
	failsBoot bool
	// keepPlacement and keepFacts are set while too little is known, as after a lost datastore.
	keepPlacement, keepFacts bool
	// passedOn is set if the datastore has given the name to another machine than the view shows.
	passedOn bool
}

// cause is why a Node changes. Each has its own brake, so that a mistake in one does not hold up another.
type cause string

const (
	byPolicy cause = "policy"
	byBoot   cause = "boot-profile"
	byFacts  cause = "facts"
)

var causes = []cause{byPolicy, byBoot, byFacts}

// change is one label or taint of one Node.
type change struct {
	cause cause
	// label is empty for a taint.
	label, value string
	taint        attest.Taint
	remove       bool
	// harmful is set if it can keep pods off the Node, evict them, or open a dedicated Node to all.
	harmful bool
	// unrecorded is set until the AttestedMachine lists the label or taint in Placed.
	// The change waits for that, but the brake counts it already.
	unrecorded bool
}

func (c change) String() string {
	switch {
	case c.label != "" && c.remove:
		return "remove the label " + c.label
	case c.label != "":
		return "set the label " + c.label + "=" + c.value
	case c.remove:
		return "remove the taint " + taintID(c.taint)
	}
	return "add the taint " + taintID(c.taint)
}

func summary(changes []change) string {
	texts := make([]string, len(changes))
	for i, c := range changes {
		texts[i] = c.String()
	}
	return strings.Join(texts, ", ")
}

// taintID identifies a taint. A Node has at most one with each key and effect.
func taintID(t attest.Taint) string { return t.Key + ":" + t.Effect }

func findTaint(node *cluster.NodeView, id string) (attest.Taint, bool) {
	for _, t := range node.Taints {
		if taintID(t.Taint) == id {
			return t.Taint, true
		}
	}
	return attest.Taint{}, false
}

// changesFor compares a Node with its target. A label or taint of the policy may be changed only once it is
// in placed. So each is on record before it is on the Node, and those that others have set are left alone.
func changesFor(node *cluster.NodeView, want target, placed fleetapi.Placed) (changes []change) {
	label := func(why cause, key string, from map[string]string) {
		have, has := node.Labels[key]
		if value, wanted := from[key]; has != wanted || have != value {
			changes = append(changes, change{cause: why, label: key, value: value, remove: !wanted, harmful: has && !want.passedOn})
		}
	}
	taint := func(why cause, id string, from []attest.Taint) {
		have, has := findTaint(node, id)
		if i := slices.IndexFunc(from, func(t attest.Taint) bool { return taintID(t) == id }); i >= 0 && from[i] != have {
			changes = append(changes, change{cause: why, taint: from[i], harmful: true})
		} else if i < 0 && has {
			changes = append(changes, change{cause: why, taint: have, remove: true, harmful: why == byPolicy && !want.passedOn})
		}
	}
	if !want.keepFacts {
		why, taints := byFacts, []attest.Taint(nil)
		if want.failsBoot {
			why, taints = byBoot, []attest.Taint{bootTaint}
		}
		for _, key := range factLabels {
			label(why, key, want.facts)
		}
		// The taint goes after a good boot, or when another machine gets the name. Dropping the policy's row leaves it.
		if want.failsBoot || want.facts != nil || want.passedOn {
			taint(why, taintID(bootTaint), taints)
		}
	}
	if !want.keepPlacement {
		for _, key := range placed.Labels {
			label(byPolicy, key, want.Labels)
		}
		for _, id := range placed.Taints {
			taint(byPolicy, id, want.Taints)
		}
		recorded := len(changes)
		for key := range want.Labels {
			if !slices.Contains(placed.Labels, key) {
				label(byPolicy, key, want.Labels)
			}
		}
		for _, t := range want.Taints {
			if !slices.Contains(placed.Taints, taintID(t)) {
				taint(byPolicy, taintID(t), want.Taints)
			}
		}
		for i := range changes[recorded:] {
			changes[recorded+i].unrecorded = true
		}
	}
	return changes
}

// nextPlaced is what the policy wants, and what it wanted earlier that is still on the Node. node may be nil.
func nextPlaced(node *cluster.NodeView, want target, placed fleetapi.Placed) (next fleetapi.Placed) {
	next.Labels = slices.Collect(maps.Keys(want.Labels))
	for _, t := range want.Taints {
		next.Taints = append(next.Taints, taintID(t))
	}
	if node != nil {
		for _, key := range placed.Labels {
			if _, has := node.Labels[key]; has {
				next.Labels = append(next.Labels, key)
			}
		}
		for _, id := range placed.Taints {
			if _, has := findTaint(node, id); has {
				next.Taints = append(next.Taints, id)
			}
		}
	}
	slices.Sort(next.Labels)
	slices.Sort(next.Taints)
	return fleetapi.Placed{Labels: slices.Compact(next.Labels), Taints: slices.Compact(next.Taints)}
}

// labelPatch returns the labels to set, with nil for each to delete.
func labelPatch(changes []change) map[string]*string {
	patch := map[string]*string{}
	for _, c := range changes {
		if c.label != "" && c.remove {
			patch[c.label] = nil
		} else if c.label != "" {
			patch[c.label] = &c.value
		}
	}
	return patch
}

// changedTaints returns a Node's taints after the changes.
func changedTaints(taints []cluster.NodeTaint, changes []change) []cluster.NodeTaint {
	taints = slices.Clone(taints)
	for _, c := range changes {
		if c.label != "" {
			continue
		}
		taints = slices.DeleteFunc(taints, func(t cluster.NodeTaint) bool { return taintID(t.Taint) == taintID(c.taint) })
		if !c.remove {
			taints = append(taints, cluster.NodeTaint{Taint: c.taint})
		}
	}
	return taints
}
