package clustersync

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/pkg/attest"
)

var (
	chip, otherChip = identity.Machine{Kind: "tpm", ID: "1"}, identity.Machine{Kind: "tpm", ID: "2"}
	gpuTaint        = attest.Taint{Key: "gpu", Effect: "NoSchedule"}
)

// oneNode is a node that has all that it should, beside a label and a taint of someone else's.
type oneNode struct {
	member fleet.Member
	node   cluster.NodeView
	shown  fleetapi.MachineStatus
	pools  []policy.Pool
	isVM   bool
}

func settledNode() *oneNode {
	return &oneNode{
		member: fleet.Member{
			Machine: chip, Holder: chip, Enrolled: true, Admitted: true,
			Placement: policy.Placement{Labels: map[string]string{"rack": "1"}, Taints: []attest.Taint{gpuTaint}},
			Standing:  registry.Standing{Machine: chip, Node: "n", SecureBoot: "on", BootProfile: "p", Boot: registry.BootPassed},
		},
		node: cluster.NodeView{
			Labels: map[string]string{"rack": "1", "theirs": "x", evidenceLabel: "tpm", secureBootLabel: "true", bootProfileLabel: "p"},
			Taints: []cluster.NodeTaint{{Taint: gpuTaint}, {Taint: attest.Taint{Key: "theirs", Effect: "NoExecute"}, TimeAdded: "then"}},
		},
		shown: fleetapi.MachineStatus{Machine: chip.String(), Placed: fleetapi.Placed{Labels: []string{"rack"}, Taints: []string{"gpu:NoSchedule"}}},
	}
}

// settle plays the passes of the sync with no brake. It returns what the Node ends with, and whether a change was harmful.
func (o *oneNode) settle(t *testing.T) (has string, harmful bool) {
	text := `{version: 1, cluster: {apiServer: "https://cp"}}`
	if !o.isVM {
		text = `{version: 1, cluster: {apiServer: "https://cp"}, nodes: [{name: "n", ek: "sha256:` + strings.Repeat("1", 64) + `", addresses: [10.0.0.1]}]}`
	}
	p, err := policy.Parse("test", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	p.Pools = o.pools
	for range 3 {
		s := observed{&survey{members: map[string]fleet.Member{"n": o.member}, policy: p},
			map[string]*cluster.NodeView{"n": &o.node}, map[string]*fleetapi.AttestedMachine{"n": {Status: o.shown}}}
		changes, _ := split(s.plan().changes["n"], nil)
		o.shown.Placed = nextPlaced(&o.node, s.target("n"), o.shown.Placed)
		for key, value := range labelPatch(changes) {
			if delete(o.node.Labels, key); value != nil {
				o.node.Labels[key] = *value
			}
		}
		o.node.Taints = changedTaints(o.node.Taints, changes)
		harmful = harmful || slices.ContainsFunc(changes, func(c change) bool { return c.harmful })
	}
	var all []string
	for _, key := range slices.Sorted(maps.Keys(o.node.Labels)) {
		all = append(all, strings.TrimPrefix(key, factPrefix)+"="+o.node.Labels[key])
	}
	for _, taint := range o.node.Taints {
		all = append(all, "!"+taint.Key+taint.TimeAdded)
	}
	return strings.Join(all, " "), harmful
}

func TestANodeGetsWhatItsMachineHasProvedAndKeepsWhatOthersSet(t *testing.T) {
	const facts, all = "boot-profile=p evidence=tpm secure-boot=true ", "boot-profile=p evidence=tpm secure-boot=true rack=1 theirs=x !gpu !theirsthen"
	blank := func(o *oneNode) {
		o.node, o.shown = cluster.NodeView{Labels: map[string]string{}}, fleetapi.MachineStatus{}
	}
	unknown := func(o *oneNode) { o.member.Standing, o.member.Admitted = registry.Standing{}, false }
	for name, c := range map[string]struct {
		edit    func(*oneNode)
		want    string
		harmful bool
	}{
		"nothing changes": {func(*oneNode) {}, all, false},
		"a new Node":      {blank, facts + "rack=1 !gpu", true},
		"a Node whose machine has never attested": {func(o *oneNode) { blank(o); unknown(o) }, "", false},
		"a lost datastore":                        {unknown, all, false},
		"a refusal for another cause":             {func(o *oneNode) { o.member.Standing.Refused = true }, all, false},
		"a failed boot": {func(o *oneNode) { o.member.Standing.Boot, o.member.Standing.Refused = registry.BootFailed, true },
			"rack=1 theirs=x !gpu !theirsthen !spirelet/boot-profile", true},
		"a boot that passes again": {func(o *oneNode) { o.node.Taints = append(o.node.Taints, cluster.NodeTaint{Taint: bootTaint}) }, all, false},
		"a report-only mismatch without Secure Boot": {func(o *oneNode) {
			o.member.Standing.Boot, o.member.Standing.SecureBoot = registry.BootReportOnly, "off"
		},
			"evidence=tpm rack=1 theirs=x !gpu !theirsthen", true},
		"the policy drops the settings": {func(o *oneNode) { o.member.Placement = policy.Placement{} }, facts + "theirs=x !theirsthen", true},
		"the policy drops the row":      {func(o *oneNode) { o.member.Enrolled, o.member.Placement = false, policy.Placement{} }, "theirs=x !theirsthen", true},
		"the policy drops a taint":      {func(o *oneNode) { o.member.Placement.Taints = nil }, facts + "rack=1 theirs=x !theirsthen", true},
		"the policy drops a tainted node's row": {func(o *oneNode) {
			o.member.Enrolled, o.node.Taints = false, []cluster.NodeTaint{{Taint: bootTaint}}
		}, "theirs=x !spirelet/boot-profile", true},
		"the policy names another TPM":                      {func(o *oneNode) { unknown(o); o.member.Machine = otherChip }, "theirs=x !gpu !theirsthen", true},
		"the name has passed on, and this policy is behind": {func(o *oneNode) { o.member.Holder = otherChip }, "theirs=x !gpu !theirsthen", false},
		"the name has passed on": {func(o *oneNode) { unknown(o); o.member.Machine, o.member.Holder = otherChip, otherChip },
			"theirs=x !gpu !theirsthen", false},
		"a VM has its pool's": {func(o *oneNode) {
			o.isVM, o.member.Standing.Pool, o.pools = true, "a", []policy.Pool{{Name: "a", Placement: policy.Placement{Labels: map[string]string{"pool": "a"}}}}
		}, facts + "pool=a theirs=x !theirsthen", true},
		"a VM whose pool was renamed": {func(o *oneNode) { o.isVM, o.member.Standing.Pool = true, "old" }, all, false},
	} {
		o := settledNode()
		c.edit(o)
		if got, harmful := o.settle(t); got != c.want || harmful != c.harmful {
			t.Errorf("%s: got %q, harmful: %t; want %q, %t", name, got, harmful, c.want, c.harmful)
		}
	}
}

func TestTheBrakeHoldsEachCauseBeyondATenthOrOne(t *testing.T) {
	changes := func(why cause, count int) map[string][]change {
		all := map[string][]change{"harmless": {{cause: why}}}
		for i := range count {
			all[fmt.Sprint(i)] = []change{{cause: why, harmful: true}}
		}
		return all
	}
	now := time.Now()
	for name, c := range map[string]struct {
		nodePlan
		lost time.Time
		want []cause
	}{
		"one of three":              {nodePlan: nodePlan{nodes: 3, changes: changes(byPolicy, 1)}},
		"two of nineteen":           {nodePlan: nodePlan{nodes: 19, changes: changes(byPolicy, 2)}, want: []cause{byPolicy}},
		"ten of a hundred":          {nodePlan: nodePlan{nodes: 100, changes: changes(byPolicy, 10)}},
		"eleven of a hundred":       {nodePlan: nodePlan{nodes: 100, changes: changes(byPolicy, 11)}, want: []cause{byPolicy}},
		"the tenth to fail":         {nodePlan: nodePlan{nodes: 100, changes: changes(byBoot, 1), failingBoot: 10}},
		"the eleventh to fail":      {nodePlan: nodePlan{nodes: 100, changes: changes(byBoot, 1), failingBoot: 11}, want: []cause{byBoot}},
		"another cause":             {nodePlan: nodePlan{nodes: 3, changes: changes(byPolicy, 1), failingBoot: 3}},
		"the second to lose a fact": {nodePlan: nodePlan{nodes: 3, changes: changes(byFacts, 1)}, lost: now, want: []cause{byFacts}},
		"the second, hours later":   {nodePlan: nodePlan{nodes: 3, changes: changes(byFacts, 1)}, lost: now.Add(-2 * time.Hour)},
		"policies that differ":      {nodePlan: nodePlan{nodes: 100, changes: changes(byBoot, 1), failingBoot: 1, disagreement: "they differ"}, want: []cause{byBoot}},
	} {
		b := newViewKeeper().brake
		b.note("earlier", changes(byFacts, 1)["0"], c.lost)
		holds := b.holds(c.nodePlan, now)
		if got := slices.Sorted(maps.Keys(holds)); !slices.Equal(got, c.want) {
			t.Errorf("%s: held %v, want %v", name, got, c.want)
		}
		if _, held := split(c.changes["harmless"], holds); len(held) > 0 {
			t.Errorf("%s: a harmless change is held", name)
		}
	}
}

// One pass has time to record a new taint in only some AttestedMachines of a large fleet.
func TestTheBrakeCountsTheNodesWhoseChangeIsNotOnRecordYet(t *testing.T) {
	for _, c := range []struct{ tainted, recorded, want int }{{100, 5, 0}, {11, 10, 0}, {10, 5, 5}, {10, 10, 10}} {
		s := observed{&survey{members: map[string]fleet.Member{}, policy: &policy.Policy{Pools: []policy.Pool{
			{Name: "plain"}, {Name: "tainted", Placement: policy.Placement{Taints: []attest.Taint{gpuTaint}}},
		}}}, map[string]*cluster.NodeView{}, map[string]*fleetapi.AttestedMachine{}}
		for i := range 100 {
			name, standing := fmt.Sprint(i), registry.Standing{Machine: chip, Node: fmt.Sprint(i), Pool: "plain"}
			if i < c.tainted {
				standing.Pool = "tainted"
			}
			s.members[name], s.nodes[name] = fleet.Member{Machine: chip, Holder: chip, Enrolled: true, Standing: standing}, &cluster.NodeView{}
			if i < c.recorded {
				s.machines[name] = &fleetapi.AttestedMachine{Status: fleetapi.MachineStatus{Placed: nextPlaced(nil, s.target(name), fleetapi.Placed{})}}
			}
		}
		plan, got := s.plan(), 0
		holds := newViewKeeper().brake.holds(plan, time.Now())
		for _, changes := range plan.changes {
			allowed, _ := split(changes, holds)
			got += len(changedTaints(nil, allowed))
		}
		if got != c.want {
			t.Errorf("%+v: %d Nodes are tainted", c, got)
		}
	}
}

func TestANameWithANewDenialWaitsForTheNextSurvey(t *testing.T) {
	old := denylist.Entry{Node: "a", Enrolment: "1"}
	s := survey{list: denylist.List{Serial: 1, Entries: []denylist.Entry{old}}}
	if got := s.outdated(denylist.List{Serial: 2, Entries: []denylist.Entry{old, {Node: "b", Enrolment: "2"}}}); !maps.Equal(got, map[string]bool{"b": true}) {
		t.Errorf("got %v", got)
	}
}

func TestALeaseIsTakenOnlyOnceItHasLookedTheSameForItsDuration(t *testing.T) {
	me, start := candidate{id: "me"}, time.Now()
	// The holder's clock is a day behind, which must not matter.
	renewed := func(at time.Duration) cluster.Lease {
		return cluster.Lease{Holder: "other", Renewed: metav1.NewMicroTime(start.Add(at - 24*time.Hour))}
	}
	for _, c := range []struct {
		lease cluster.Lease
		at    time.Duration
		want  bool
	}{
		{renewed(0), 0, false},
		{renewed(0), leaseDuration - time.Second, false},
		{renewed(time.Second), leaseDuration, false},
		{renewed(time.Second), 2 * leaseDuration, true},
		{cluster.Lease{}, 2 * leaseDuration, true},
		{cluster.Lease{Holder: "me"}, 2 * leaseDuration, true},
	} {
		if got := me.mayTake(c.lease, start.Add(c.at)); got != c.want {
			t.Errorf("%+v at %v: got %t", c.lease, c.at, got)
		}
	}
}

func TestAnotherServersReleaseAndPolicyAreRespected(t *testing.T) {
	p, inForce := newPeers("", nil), &policy.Policy{}
	if p.disagreement(inForce) == "" {
		t.Error("servers that were not read count as agreeing")
	}
	p.others.Store(&[]cluster.SyncServer{{Policy: policyHash(inForce), Guards: []string{"newer"}}})
	if p.disagreement(inForce) != "" || p.disagreement(&policy.Policy{Hash: [32]byte{1}}) == "" || !p.haveGuard("newer") || p.haveGuard("edited") {
		t.Error("the other server's word is misread")
	}
}
