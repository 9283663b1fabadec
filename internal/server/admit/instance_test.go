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
		"no address yet":                 {func(s *scene) { s.Description.Addresses = nil }, waits},
		"a TPM node's address":           {func(s *scene) { s.Description.Addresses = []netip.Addr{netip.MustParseAddr("10.0.0.1")} }, wire.CodeNoAddress},
		"an unknown age":                 {func(s *scene) { s.Description.Created = time.Time{} }, wire.CodeNeedsApproval},
		"a name that a TPM still holds":  {func(s *scene) { heldBy(s, Machine(p.Nodes[0])) }, wire.CodeNameTaken},
		"a Node with another providerID": {func(s *scene) { s.Node = &ClusterNode{Exists: true, ProviderID: "gce://x", Addresses: address} }, wire.CodeNameTaken},
		"a pin without entries":          {func(s *scene) { s.state.Pins[me.Instance()] = registry.Pin{Machine: pod} }, wire.CodeNeedsApproval},
		"entries without a pin":          {func(s *scene) { heldBy(s, pod); clear(s.state.Pins) }, wire.CodeNeedsApproval},
		"another key costs no lookup":    {func(s *scene) { heldBy(s, pod); s.Asked = false }, wire.CodeNeedsApproval},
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
		"that is no longer listed":       {func(s *scene) { heldBy(s, me); s.Description.State = cloud.Unlisted }, wire.CodeInstanceGone},
		"that was gone at last sight":    {func(s *scene) { heldBy(s, me); s.Description.State, s.Description.Current = cloud.Gone, false }, wire.CodeInstanceGone},
		"whose old address is cached": {func(s *scene) {
			heldBy(s, me)
			s.Description.Addresses, s.Description.Current = []netip.Addr{netip.MustParseAddr("10.0.0.3")}, false
		}, granted},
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
