package admit

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// scene is a young instance of a pool, with every question answered in its favour.
type scene struct {
	Findings
	state *registry.State
}

func TestDecisionsAboutInstances(t *testing.T) {
	p, err := policy.Parse("policy", fmt.Appendf(nil, `version: 1
cluster: {apiServer: "https://cp", reservedNames: [w-reserved]}
nodes: [{name: metal, ek: "%064d", addresses: [10.0.0.1]}]
pools: [{name: a, cloud: gcp, project: prod, region: us-east1, memberOf: instance-group/w, namePattern: "w-*"}]
`, 1))
	if err != nil {
		t.Fatal(err)
	}
	now, address := time.Now(), []netip.Addr{netip.MustParseAddr("10.0.0.2")}
	me := identity.Machine{Kind: cloud.GCP, ID: "prod/us-east1-b/1", HostKey: "aa"}
	pod, rival := identity.Machine{Kind: me.Kind, ID: me.ID, HostKey: "bb"}, identity.Machine{Kind: me.Kind, ID: "prod/us-east1-b/2", HostKey: "cc"}
	heldBy := func(s *scene, holder identity.Machine) {
		s.state = registry.NewState(EntriesOf(p, holder, "w-1", address)...)
		s.state.Pins[holder.Instance()] = registry.Pin{Machine: holder, Node: "w-1", Time: now.Add(-time.Hour)}
	}
	recreated := func(s *scene) {
		heldBy(s, pod)
		s.Description.Created, s.Description.Imaged = now.AddDate(-1, 0, 0), now.Add(-time.Minute)
		s.Node = &ClusterNode{Exists: true, Addresses: address, Heartbeat: now.Add(-5 * time.Minute)}
	}
	approvedAt := func(s *scene, at time.Time) {
		heldBy(s, pod)
		s.state.Approvals[me.Instance()] = registry.Approval{Machine: me, Time: at}
	}
	const pins, granted, waits, writes = "pins", "granted", "waits", "writes"

	for name, c := range map[string]struct {
		change func(*scene)
		want   string
	}{
		"a young member":                 {func(*scene) {}, pins},
		"another project":                {func(s *scene) { s.Description.Account = "test" }, wire.CodeNoPool},
		"another region":                 {func(s *scene) { s.Description.Region = "us-west1" }, wire.CodeNoPool},
		"no name that Kubernetes takes":  {func(s *scene) { s.Description.Name = "w-_" }, wire.CodeNoPool},
		"a reserved name":                {func(s *scene) { s.Description.Name = "w-reserved" }, wire.CodeNameTaken},
		"no name yet":                    {func(s *scene) { s.Description.Name = "" }, waits},
		"no name for long":               {func(s *scene) { s.Description.Name, s.Description.Created = "", now.Add(-11*time.Minute) }, wire.CodeNoPool},
		"no address yet":                 {func(s *scene) { s.Description.Addresses = nil }, waits},
		"a TPM node's address":           {func(s *scene) { s.Description.Addresses = []netip.Addr{netip.MustParseAddr("10.0.0.1")} }, wire.CodeNoAddress},
		"an unknown age":                 {func(s *scene) { s.Description.Created = time.Time{} }, wire.CodeNeedsApproval},
		"a name that a TPM still holds":  {func(s *scene) { heldBy(s, Machine(p.Nodes[0])) }, wire.CodeNameTaken},
		"a Node with another providerID": {func(s *scene) { s.Node = &ClusterNode{Exists: true, ProviderID: "gce://x", Addresses: address} }, wire.CodeNameTaken},
		"a pin without entries":          {func(s *scene) { s.state.Pins[me.Instance()] = registry.Pin{Machine: pod} }, wire.CodeNeedsApproval},
		"entries without a pin":          {func(s *scene) { heldBy(s, pod); clear(s.state.Pins) }, wire.CodeNeedsApproval},
		"a gone holder":                  {func(s *scene) { heldBy(s, rival); s.Gone[rival] = true }, pins},
		"a gone holder of a control-plane name": {func(s *scene) {
			heldBy(s, rival)
			s.Gone[rival], s.Node = true, &ClusterNode{Exists: true, ControlPlane: true}
		}, wire.CodeNameTaken},
		"a gone holder of a name that a third machine has": {func(s *scene) {
			heldBy(s, rival)
			s.Gone[rival], s.Node = true, &ClusterNode{Exists: true, ProviderID: "gce://x", Ready: true}
		}, wire.CodeNameTaken},
		"the Node of a pruned predecessor": {func(s *scene) {
			s.Node = &ClusterNode{Exists: true, Addresses: address, Heartbeat: now.Add(-time.Minute)}
		}, pins},
		"its own Node, not Ready": {func(s *scene) {
			s.Node = &ClusterNode{Exists: true, Addresses: address, Heartbeat: now.Add(time.Minute)}
		}, wire.CodeNeedsApproval},
		"half listed":                    {func(s *scene) { s.Description.Addresses, s.Description.Groups = nil, nil }, waits},
		"a known node":                   {func(s *scene) { heldBy(s, me) }, granted},
		"that has left its group":        {func(s *scene) { heldBy(s, me); s.Description.Groups = nil }, wire.CodeNoPool},
		"that is stopped":                {func(s *scene) { heldBy(s, me); s.Description.State = cloud.Stopped }, waits},
		"that was stopped at last sight": {func(s *scene) { heldBy(s, me); s.Description.State, s.Description.Current = cloud.Stopped, false }, granted},
		"that is no longer listed":       {func(s *scene) { heldBy(s, me); s.Description.State, s.Description.Absent = cloud.Unlisted, true }, wire.CodeInstanceGone},
		"that is no longer found":        {func(s *scene) { heldBy(s, me); s.Description.State, s.Description.Absent = cloud.NotFound, true }, wire.CodeInstanceGone},
		"that was unlisted once":         {func(s *scene) { heldBy(s, me); s.Description.State = cloud.Unlisted }, granted},
		"that was not found once":        {func(s *scene) { heldBy(s, me); s.Description.State = cloud.NotFound }, granted},
		"whose key is on a new disk":     {func(s *scene) { heldBy(s, me); s.Description.Imaged = now }, pins},
		"that was gone at last sight":    {func(s *scene) { heldBy(s, me); s.Description.State, s.Description.Current = cloud.Gone, false }, wire.CodeInstanceGone},
		"whose old address is cached": {func(s *scene) {
			heldBy(s, me)
			s.Description.Addresses, s.Description.Current = []netip.Addr{netip.MustParseAddr("10.0.0.3")}, false
		}, granted},

		"approved since the pin":  {func(s *scene) { approvedAt(s, now) }, pins},
		"approved before the pin": {func(s *scene) { approvedAt(s, now.Add(-2*time.Hour)) }, wire.CodeNeedsApproval},
		"a recreated instance":    {recreated, pins},
		"whose Node was deleted":  {func(s *scene) { recreated(s); s.Node = &ClusterNode{} }, pins},
		"whose entries were pruned": {func(s *scene) {
			recreated(s)
			s.state = registry.NewState()
			s.state.Pins[me.Instance()] = registry.Pin{Machine: pod, Node: "w-1", Time: now.Add(-time.Hour), Missed: now}
		}, pins},
		"that is still being made":   {func(s *scene) { recreated(s); s.Description.Instance = cloud.Instance{State: cloud.NotFound} }, waits},
		"that is revoked":            {func(s *scene) { recreated(s); s.state.Tombstones[me.Instance()] = registry.Tombstone{} }, wire.CodeRevoked},
		"that is in no group":        {func(s *scene) { recreated(s); s.Description.Groups = nil }, wire.CodeNoPool},
		"whose Node is Ready":        {func(s *scene) { recreated(s); s.Node.Ready = true }, wire.CodeNameTaken},
		"whose kubelet has run":      {func(s *scene) { recreated(s); s.Node.Heartbeat = now }, wire.CodeNeedsApproval},
		"whose Node has no status":   {func(s *scene) { recreated(s); s.Node.Heartbeat = time.Time{} }, wire.CodeNeedsApproval},
		"whose Node is another's":    {func(s *scene) { recreated(s); s.Node.ProviderID = "gce://x" }, wire.CodeNeedsApproval},
		"of the control plane":       {func(s *scene) { recreated(s); s.Node.ControlPlane = true }, wire.CodeNeedsApproval},
		"whose old key has attested": {func(s *scene) { recreated(s); s.Description.Recalled = now }, wire.CodeNeedsApproval},
		"by an old description":      {func(s *scene) { recreated(s); s.Description.Current = false }, wire.CodeNeedsApproval},
		"recreated too long ago":     {func(s *scene) { recreated(s); s.Now = now.Add(time.Hour) }, wire.CodeNeedsApproval},
		"pinned by a slow clock": {func(s *scene) {
			heldBy(s, pod)
			s.Description.Imaged = s.state.Pins[me.Instance()].Time.Add(cloud.MaxSkew)
		}, wire.CodeNeedsApproval},
	} {
		s := scene{state: registry.NewState(), Findings: Findings{
			Now: now, Asked: true, Name: "w-1", Gone: map[identity.Machine]bool{}, Node: &ClusterNode{},
			Description: &cloud.Description{Current: true, Instance: cloud.Instance{
				State: cloud.Running, Account: "prod", Region: "us-east1", Groups: []string{"instance-group/w"}, Name: "w-1", Addresses: address, Created: now,
			}},
		}}
		c.change(&s)
		got := writes
		switch d, err := DecideInstance(p, s.state, me, s.Findings); {
		case errors.Is(err, ErrNotReady):
			got = waits
		case d.Refusal != nil && d.Settled() && !d.Evict:
			got = d.Refusal.Code
		case d.Pin != nil:
			got = pins
		case d.Settled():
			got = granted
		}
		if got != c.want {
			t.Errorf("%s: %s, want %s", name, got, c.want)
		}
	}
}

func TestAnotherKeyCostsNoLookupWhereGroupsNeverKeepAnID(t *testing.T) {
	for _, kind := range []string{cloud.AWS, cloud.Azure} {
		state, pod := registry.NewState(), identity.Machine{Kind: kind, ID: "a/b/c", HostKey: "bb"}
		state.Pins[pod.Instance()] = registry.Pin{Machine: identity.Machine{Kind: kind, ID: pod.ID, HostKey: "aa"}}
		if d, err := DecideInstance(&policy.Policy{}, state, pod, Findings{}); err != nil || d.Refusal == nil || d.Refusal.Code != wire.CodeNeedsApproval {
			t.Errorf("%s: got %+v, %v", kind, d, err)
		}
	}
}
