// Package gcp is a fake of Compute Engine: one project, with a regional
// managed instance group in three zones. It shares no code with the prover or
// the verifier, nor their JWT library.
package gcp

import (
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	project       = "example-project"
	projectNumber = 123456789012
	region        = "europe-west1"
	groupName     = "workers"

	nodeAccount     = "nodes@" + project + ".iam.gserviceaccount.com"
	outsiderAccount = "others@" + project + ".iam.gserviceaccount.com"
	serverAccount   = "spirelet-server@" + project + ".iam.gserviceaccount.com"
)

var zones = []string{region + "-b", region + "-c", region + "-d"}

// Cloud implements cloudfake.Cloud.
type Cloud struct {
	serverKey *key

	mu       sync.Mutex
	machines map[cloud.ID]*machine
	// byName holds the machines that are not deleted, by ZONE/NAME.
	byName map[string]*machine
	// members are the group's, in the order of their launch.
	members []*machine
	// signingKeys are the published ones. The last signs.
	signingKeys    []*key
	tokenURLs      map[string]bool
	accessTokens   map[string]time.Time
	fault          cloudfake.Fault
	disksForbidden bool
	calls          map[metric][]time.Time
}

var _ cloudfake.Cloud = (*Cloud)(nil)

type machine struct {
	number, zone, name, account string
	created                     time.Time
	state                       cloud.State
	addresses                   []netip.Addr
	disk                        disk
}

// New returns a project with no machines.
func New() *Cloud {
	return &Cloud{
		serverKey:    newKey(),
		machines:     map[cloud.ID]*machine{},
		byName:       map[string]*machine{},
		signingKeys:  []*key{newKey()},
		tokenURLs:    map[string]bool{},
		accessTokens: map[string]time.Time{},
		calls:        map[metric][]time.Time{},
	}
}

func (*Cloud) Kind() string { return cloud.GCP }

func (*Cloud) Scope() cloud.Scope {
	return cloud.Scope{Account: project, Region: region, MemberOf: "instance-group/" + groupName}
}

func (*Cloud) DMI() map[string]string {
	return map[string]string{
		"sys_vendor":   "Google",
		"bios_vendor":  "Google",
		"board_vendor": "Google",
		"board_name":   "Google Compute Engine",
		"product_name": "Google Compute Engine",
	}
}

func machineID(zone, number string) cloud.ID { return cloud.ID(project + "/" + zone + "/" + number) }

// Launch picks the zone by the name, so that a replacement lands where the
// deleted machine was. While the name is in use there, it takes the next zone.
func (c *Cloud) Launch(spec cloudfake.Machine) (cloud.ID, cloud.Instance) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := &machine{
		number:    strconv.FormatInt(1e18+rand.Int64N(8e18), 10),
		name:      spec.Name,
		account:   outsiderAccount,
		created:   time.Now().Add(-spec.Age).Truncate(time.Millisecond).UTC(),
		state:     cloud.Running,
		addresses: primary(spec.Addresses),
	}
	m.disk = disk{created: m.created}
	if m.name == "" {
		m.name = groupName + "-" + m.number[11:]
	}
	first := int(crc32.ChecksumIEEE([]byte(m.name)) % uint32(len(zones)))
	for i := range zones {
		if m.zone = zones[(first+i)%len(zones)]; c.byName[m.zone+"/"+m.name] == nil {
			break
		}
	}
	var groups []string
	if !spec.Outsider {
		m.account = nodeAccount
		c.members = append(c.members, m)
		groups = append(groups, c.Scope().MemberOf)
	}
	id := machineID(m.zone, m.number)
	c.machines[id], c.byName[m.zone+"/"+m.name] = m, m
	return id, cloud.Instance{
		State:      cloud.Running,
		Account:    project,
		Region:     region,
		Name:       m.name,
		ProviderID: "gce://" + project + "/" + m.zone + "/" + m.name,
		Addresses:  slices.Clone(m.addresses),
		Created:    m.created,
		Imaged:     m.disk.created,
		Groups:     append(groups, "service-account/"+m.account),
	}
}

// primary returns the first address of each family, which is all that an interface has.
func primary(addresses []netip.Addr) []netip.Addr {
	var kept []netip.Addr
	for _, family := range []func(netip.Addr) bool{netip.Addr.Is4, netip.Addr.Is6} {
		if i := slices.IndexFunc(addresses, family); i >= 0 {
			kept = append(kept, addresses[i])
		}
	}
	return kept
}

// SetState deletes a machine that is Gone without a trace, as Compute Engine
// does. One that is Unlisted is known to its group alone.
func (c *Cloud) SetState(id cloud.ID, state cloud.State) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.machines[id]
	m.state = state
	if state != cloud.Gone {
		c.byName[m.zone+"/"+m.name] = m
	} else if c.byName[m.zone+"/"+m.name] == m {
		delete(c.byName, m.zone+"/"+m.name)
	}
}

func (c *Cloud) SetAddresses(id cloud.ID, addresses ...netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.machines[id].addresses = primary(addresses)
}

func (c *Cloud) SetFault(fault cloudfake.Fault) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fault = fault
}
