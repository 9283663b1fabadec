package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Action is what happens to a thing in the policy.
type Action string

// The actions of a Change.
const (
	Added   Action = "added"
	Dropped Action = "dropped"
	Changed Action = "changed"
)

// Risk is why a change needs the operator's consent.
type Risk string

// The risks of a Change.
const (
	// Drops means that machines which were admitted may no longer be, or that their pods are evicted.
	Drops Risk = "drops"
	// Moves means that a name goes to another TPM, or a TPM to another name.
	Moves Risk = "moves"
	// Weakens means that less is checked, or that more is trusted or allowed.
	Weakens Risk = "weakens"
)

// Change is one difference between two policies. Its JSON is stable.
type Change struct {
	// Section is a top key of the policy, such as "nodes".
	Section string `json:"section"`
	// Name is empty in a section that is not a list of named things.
	Name   string `json:"name,omitempty"`
	Action Action `json:"action"`
	// Key is the setting that is changed. From and To are empty where it has no value. To sums up what is added.
	Key  string `json:"key,omitempty"`
	From string `json:"from,omitempty"`
	To   string `json:"to,omitempty"`
	Risk Risk   `json:"risk,omitempty"`
	// Effect says in words what the risk is.
	Effect string `json:"effect,omitempty"`
}

// Diff is how one policy differs from another in meaning. Its JSON is stable.
type Diff struct {
	Changes []Change `json:"changes"`
	// Risky counts the changes that have a Risk.
	Risky int `json:"risky"`
}

var singular = map[string]string{"nodes": "node", "pools": "pool", "bootProfiles": "boot profile", "identities": "identity", "clouds": "cloud"}

// String returns the change as a line, which starts with "!" if it has a risk.
func (c Change) String() string {
	if c.Risk != "" {
		return "! " + c.Text() + ": " + c.Effect
	}
	return "  " + c.Text()
}

// Text says what is changed, and how.
func (c Change) Text() string {
	subject := c.Section
	if c.Name != "" {
		subject = singular[c.Section] + " " + c.Name
	}
	return subject + ": " + strings.TrimSpace(string(c.Action)+" "+c.Detail())
}

// Detail gives the values of the change, if it has any.
func (c Change) Detail() string {
	switch {
	case c.Action == Changed:
		return fmt.Sprintf("%s from %s to %s", c.Key, cmp.Or(c.From, "none"), cmp.Or(c.To, "none"))
	case c.To != "":
		return "(" + c.To + ")"
	}
	return ""
}

// Compare returns what replacing the policy old with next would change.
// Comments, spelling and the order of nodes make no difference.
func Compare(old, next *Policy) Diff {
	d := &differ{old: old, next: next, Diff: Diff{Changes: []Change{}}}
	d.settings()
	d.bootProfiles()
	d.identities()
	d.clouds()
	d.pools()
	d.nodes()
	return d.Diff
}

type differ struct {
	Diff
	old, next *Policy
}

// danger is a Risk and its effect. The zero value is none.
type danger struct {
	risk   Risk
	effect string
}

var harmless danger

func weakensIf(weaker bool, format string, args ...any) danger {
	if !weaker {
		return harmless
	}
	return danger{Weakens, fmt.Sprintf(format, args...)}
}

// together is every danger of one change, so that none hides another. Its risk is the first one's.
func together(dangers ...danger) (sum danger) {
	var effects []string
	for _, d := range dangers {
		if d != harmless {
			sum.risk, effects = cmp.Or(sum.risk, d.risk), append(effects, d.effect)
		}
	}
	sum.effect = strings.Join(effects, "; ")
	return sum
}

// subject records the changes of one thing.
type subject struct {
	diff          *Diff
	section, name string
}

func (d *differ) about(section, name string) subject { return subject{&d.Diff, section, name} }

func (s subject) record(c Change, why danger) {
	c.Section, c.Name, c.Risk, c.Effect = s.section, s.name, why.risk, why.effect
	if c.Risk != "" {
		s.diff.Risky++
	}
	s.diff.Changes = append(s.diff.Changes, c)
}

func (s subject) added(summary string, why danger) { s.record(Change{Action: Added, To: summary}, why) }

func (s subject) dropped(why danger) { s.record(Change{Action: Dropped}, why) }

// key records a setting if its value differs.
func (s subject) key(key, from, to string, why danger) {
	if from != to {
		s.record(Change{Action: Changed, Key: key, From: from, To: to}, why)
	}
}

func (s subject) flag(key string, from, to bool, why danger) {
	s.key(key, strconv.FormatBool(from), strconv.FormatBool(to), why)
}

func (s subject) duration(key string, from, to time.Duration, why danger) {
	text := func(d time.Duration) string {
		if d == 0 {
			return ""
		}
		return yamlfile.Duration(d).String()
	}
	s.key(key, text(from), text(to), why)
}

// words returns a list as text, sorted and without duplicates.
func words[T ~string](list []T) string {
	sorted := texts(list)
	slices.Sort(sorted)
	return strings.Join(slices.Compact(sorted), " ")
}

func texts[T ~string](list []T) []string {
	all := make([]string, len(list))
	for i, item := range list {
		all[i] = string(item)
	}
	return all
}

func without[T comparable](list, other []T) []T {
	return slices.DeleteFunc(slices.Clone(list), sets.New(other...).Has)
}

func keysOfBoth[K cmp.Ordered, V any](a, b map[K]V) []K {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.Compact(keys)
}

func (d *differ) settings() {
	s, was, is := d.about("cluster", ""), d.old.Cluster, d.next.Cluster
	s.key("apiServer", was.APIServer, is.APIServer, harmless)
	s.key("caFile", was.CAFile, is.CAFile, danger{Weakens, "nodes trust the cluster CAs of another file"})
	s.flag("kubeProxy", was.KubeProxy, is.KubeProxy, harmless)
	freed := words(without(was.ReservedNames, is.ReservedNames))
	s.key("reservedNames", words(was.ReservedNames), words(is.ReservedNames), weakensIf(freed != "", "a machine may get the name %s", freed))

	s = d.about("lifetimes", "")
	s.duration("client", d.old.Lifetimes.Client, d.next.Lifetimes.Client, harmless)
	s.duration("serving", d.old.Lifetimes.Serving, d.next.Lifetimes.Serving, harmless)

	s = d.about("ekCertificates", "")
	old, next := d.old.EKCertificates, d.next.EKCertificates
	checked := old.TrustedCAs != ""
	if next.TrustedCAs == "" {
		s.key("trustedCAs", old.TrustedCAs, "", danger{Weakens, "EK certificates are no longer checked"})
		return
	}
	s.key("trustedCAs", old.TrustedCAs, next.TrustedCAs, weakensIf(checked, "other manufacturers may be trusted"))
	s.flag("reportOnly", old.ReportOnly, next.ReportOnly, weakensIf(checked && next.ReportOnly, "a TPM that no manufacturer vouches for is admitted"))
	excepted := words(without(next.Except, old.Except))
	s.key("except", words(old.Except), words(next.Except), weakensIf(checked && excepted != "", "the EK certificate of %s is no longer checked", excepted))
}

func (d *differ) bootProfiles() {
	for _, name := range keysOfBoth(d.old.BootProfiles, d.next.BootProfiles) {
		// Adding or dropping a profile has an effect only through the nodes that name it.
		switch s, old, next := d.about("bootProfiles", name), d.old.BootProfiles[name], d.next.BootProfiles[name]; {
		case old == nil:
			s.added(next.Rules(), harmless)
		case next == nil:
			s.dropped(harmless)
		default:
			reportOnly, secureBoot, pcrs := weakenedBoot(old, next)
			s.flag("reportOnly", old.ReportOnly, next.ReportOnly, reportOnly)
			s.flag("requireSecureBoot", old.RequireSecureBoot, next.RequireSecureBoot, secureBoot)
			s.key("pcrs", setsText(old), setsText(next), pcrs)
		}
	}
}

func setsText(b *BootProfile) string {
	var all []string
	for _, set := range b.Sets {
		all = append(all, "{"+strings.Join(set.Pairs(), " ")+"}")
	}
	return words(all)
}

// weakenedBoot says what each setting of next checks less than that of old. One more set
// of the same PCRs, as after a firmware update, checks no less.
func weakenedBoot(old, next *BootProfile) (reportOnly, secureBoot, pcrs danger) {
	pcrs = weakensIf(len(old.Sets) > 0 && len(next.Sets) == 0, "any PCR values are accepted")
	for _, set := range next.Sets {
		if len(old.Sets) == 0 || slices.ContainsFunc(old.Sets, func(s PCRSet) bool { return maps.Equal(s, set) }) {
			continue
		}
		lacking, forgeable := old.Lacking(set), set.Unanchored()
		pcrs = cmp.Or(pcrs, weakensIf(len(lacking) > 0, "the PCRs %v are no longer checked", lacking),
			weakensIf(len(forgeable) > 0, "any boot loader can put the new values into the PCRs %v", forgeable))
	}
	return weakensIf(next.ReportOnly && !old.ReportOnly, "a boot that does not fit is admitted"),
		weakensIf(old.RequireSecureBoot && !next.RequireSecureBoot, "Secure Boot is no longer required"), pcrs
}

func (d *differ) identities() {
	for _, name := range keysOfBoth(d.old.Identities, d.next.Identities) {
		old, was := d.old.Identities[name]
		next, is := d.next.Identities[name]
		switch s := d.about("identities", string(name)); {
		case !was:
			s.added("user "+next.User+labelled(", for ", next.audience()), widerAudience(Identity{}, next))
		case !is:
			s.dropped(harmless)
		default:
			more := func(gains bool) danger {
				return weakensIf(gains && next.Privileged, "the nodes with this privileged identity get other rights")
			}
			s.key("user", old.User, next.User, more(true))
			s.key("groups", words(old.Groups), words(next.Groups), more(len(without(next.Groups, old.Groups)) > 0))
			s.flag("etcdClient", old.EtcdClient, next.EtcdClient, more(next.EtcdClient))
			s.flag("privileged", old.Privileged, next.Privileged, harmless)
			// A program must match every selector, and with none only the daemon gets the certificate.
			wider := len(next.Selectors) > 0 && (len(old.Selectors) == 0 || len(without(old.Selectors, next.Selectors)) > 0)
			s.key("selectors", words(old.Selectors), words(next.Selectors), weakensIf(wider, "other programs get the certificate"))
			s.duration("ttl", old.Lifetime, next.Lifetime, harmless)
			s.flag("allNodes", old.AllNodes, next.AllNodes, widerAudience(old, Identity{Privileged: next.Privileged, AllNodes: next.AllNodes}))
			s.key("nodeSelector", words(labelTexts(old.NodeSelector)), words(labelTexts(next.NodeSelector)),
				widerAudience(old, Identity{Privileged: next.Privileged, NodeSelector: next.NodeSelector}))
		}
	}
}

// widerAudience is the danger of next selecting nodes that old did not, also if there are none yet.
func widerAudience(old, next Identity) danger {
	return weakensIf(next.Privileged && next.audience() != "" && !old.selects(next.NodeSelector), "%s get this privileged identity", next.audience())
}

// labelled returns text after its label, or "" if there is no text.
func labelled(label, text string) string {
	if text == "" {
		return ""
	}
	return label + text
}

func gainsKeys(old, next Placement) danger {
	return weakensIf(next.ControlPlane && !old.ControlPlane, "it may receive the cluster's CA keys")
}

func (s subject) placement(old, next Placement) {
	s.flag("controlPlane", old.ControlPlane, next.ControlPlane, gainsKeys(old, next))
	s.key("labels", words(labelTexts(old.Labels)), words(labelTexts(next.Labels)), harmless)
	evicts := harmless
	if gained := slices.DeleteFunc(without(next.Taints, old.Taints), func(t attest.Taint) bool { return t.Effect != noExecute }); len(gained) > 0 {
		evicts = danger{Drops, "pods that do not tolerate " + words(taintTexts(gained)) + " are evicted"}
	}
	opens := slices.ContainsFunc(without(old.Taints, next.Taints), func(t attest.Taint) bool { return slices.Contains(controlPlaneKeys, t.Key) })
	s.key("taints", words(taintTexts(old.Taints)), words(taintTexts(next.Taints)),
		together(evicts, weakensIf(opens, "any pod may run beside the cluster's CA keys")))
}

// grants is the danger of giving a node or pool the identities next in place of old.
func (d *differ) grants(old, next []identity.Role) danger {
	gained := slices.DeleteFunc(without(next, old), func(role identity.Role) bool { return !d.next.Identities[role].Privileged })
	return weakensIf(len(gained) > 0, "it gets the privileged identity %s", words(gained))
}

func (d *differ) clouds() {
	for _, kind := range cloud.Kinds() {
		s, old, next := d.about("clouds", kind), d.old.Clouds[kind], d.next.Clouds[kind]
		why := weakensIf(len(d.old.Cloud(kind).Scopes) > 0, "this decides whose word is taken for the cloud's")
		s.key("partition", old.Partition, next.Partition, why)
		s.key("apiEndpoint", old.APIEndpoint, next.APIEndpoint, why)
		s.key("proofEndpoint", old.ProofEndpoint, next.ProofEndpoint, why)
		s.key("loginEndpoint", old.LoginEndpoint, next.LoginEndpoint, why)
		s.key("tlsCAFile", old.TLSCAFile, next.TLSCAFile, why)
		s.key("signerCAFile", old.SignerCAFile, next.SignerCAFile, why)
	}
}

func (d *differ) pools() {
	find := func(p *Policy, name string) int {
		return slices.IndexFunc(p.Pools, func(pool Pool) bool { return pool.Name == name })
	}
	var oldOrder, nextOrder, promoted []string
	for _, old := range d.old.Pools {
		if find(d.next, old.Name) < 0 {
			d.about("pools", old.Name).dropped(danger{Drops, "its VMs are refused, unless another pool has them"})
		} else {
			oldOrder = append(oldOrder, old.Name)
		}
	}
	for _, next := range d.next.Pools {
		s, i := d.about("pools", next.Name), find(d.old, next.Name)
		if i < 0 {
			s.added(strings.Join([]string{next.Cloud, next.Account, next.Region, next.MemberOf, next.NamePattern}, " ")+
				labelled(", identities ", words(next.Identities))+labelled(", ", next.Summary()),
				together(gainsKeys(Placement{}, next.Placement), d.grants(nil, next.Identities)))
			continue
		}
		nextOrder = append(nextOrder, next.Name)
		old, others := d.old.Pools[i], danger{Drops, "VMs that it had may be refused, and others admitted"}
		s.key("cloud", old.Cloud, next.Cloud, others)
		s.key("account", old.Account, next.Account, others)
		s.key("region", old.Region, next.Region, others)
		s.key("memberOf", old.MemberOf, next.MemberOf, others)
		s.key("namePattern", old.NamePattern, next.NamePattern, others)
		s.key("nodeName", string(cmp.Or(old.NodeName, InstanceID)), string(cmp.Or(next.NodeName, InstanceID)), others)
		s.duration("maxAge", old.MaxAge, next.MaxAge, weakensIf(next.MaxAge > old.MaxAge, "older VMs enrol without an approval"))
		s.key("identities", words(old.Identities), words(next.Identities), d.grants(old.Identities, next.Identities))
		s.flag("privileged", old.Privileged, next.Privileged, harmless)
		s.placement(old.Placement, next.Placement)
		// A VM that fits two pools is in the first.
		overtakes := len(without(oldOrder[:slices.Index(oldOrder, next.Name)], nextOrder)) > 0
		if overtakes && (next.ControlPlane || d.grants(nil, next.Identities) != harmless) {
			promoted = append(promoted, next.Name)
		}
	}
	d.about("pools", "").key("order", strings.Join(oldOrder, " "), strings.Join(nextOrder, " "),
		weakensIf(len(promoted) > 0, "VMs of other pools may get the privileges of %s", words(promoted)))
}

// counterpart finds n, a node of the policy from, in the policy to: by its name, or else by its TPM under a new name.
func counterpart(n Node, from, to *Policy) (Node, bool) {
	if same, ok := to.NodeByName(n.Name); ok {
		return same, true
	}
	renamed, ok := to.NodeByEK(n.EK)
	_, taken := from.NodeByName(renamed.Name)
	return renamed, ok && !taken
}

func (d *differ) nodes() {
	for _, next := range d.next.Nodes {
		s := d.about("nodes", next.Name)
		old, ok := counterpart(next, d.next, d.old)
		if !ok {
			s.added(strings.Join(append([]string{next.EK.String()}, next.AddressStrings()...), " ")+
				", boot profile "+cmp.Or(next.BootProfile, "none")+", identities "+cmp.Or(words(next.Identities), "none")+labelled(", ", next.Summary()),
				together(gainsKeys(Placement{}, next.Placement), d.grants(nil, next.Identities), widerRanges(Node{}, next)))
			continue
		}
		if old.Equal(next) && slices.Equal(old.Identities, next.Identities) {
			continue
		}
		s.key("name", old.Name, next.Name, danger{Moves, "the machine loses the name " + old.Name})
		s.key("ek", old.EK.String(), next.EK.String(), danger{Moves, "the name goes to another TPM"})
		s.key("addresses", strings.Join(old.AddressStrings(), " "), strings.Join(next.AddressStrings(), " "), widerRanges(old, next))
		s.key("bootProfile", old.BootProfile, next.BootProfile, d.otherProfile(old, next))
		s.key("identities", words(old.Identities), words(next.Identities), d.grants(old.Identities, next.Identities))
		s.placement(old.Placement, next.Placement)
	}
	for _, old := range d.old.Nodes {
		if _, ok := counterpart(old, d.old, d.next); !ok {
			d.about("nodes", old.Name).dropped(danger{Drops, "it gets no new certificates"})
		}
	}
}

func widerRanges(old, next Node) danger {
	for _, a := range next.Addresses {
		covers := func(b Address) bool { return b.prefix.Bits() <= a.prefix.Bits() && b.prefix.Overlaps(a.prefix) }
		if _, fixed := a.Fixed(); !fixed && !slices.ContainsFunc(old.Addresses, covers) {
			return danger{Weakens, "it may claim any address in " + a.String()}
		}
	}
	return harmless
}

func (d *differ) otherProfile(old, next Node) danger {
	if old.BootProfile == "" {
		return harmless
	}
	if next.BootProfile == "" {
		return danger{Weakens, "its boot is no longer checked"}
	}
	reportOnly, secureBoot, pcrs := weakenedBoot(d.old.BootProfiles[old.BootProfile], d.next.BootProfiles[next.BootProfile])
	return cmp.Or(reportOnly, secureBoot, pcrs)
}
