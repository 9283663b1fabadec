// Package aws is a fake of EC2's metadata service, STS and the EC2 API. It
// shares no code with the AWS SDK, the prover or the verifier.
package aws

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	account = "123456789012"
	region  = "eu-west-1"
	zone    = region + "a"
	group   = "workers"
	profile = "nodes"
)

// Cloud is one AWS account in one region.
type Cloud struct {
	mu       sync.Mutex
	machines map[string]*machine
	// principals are by access key ID.
	principals map[string]principal
	fault      cloudfake.Fault
	sts, ec2   quota
}

var _ cloudfake.Cloud = (*Cloud)(nil)

type machine struct {
	id, dnsName       string
	state             cloud.State
	addresses         []netip.Addr
	created, launched time.Time
	outsider          bool
	keys              Keys
	// tokenSecret signs the metadata service's session tokens.
	tokenSecret string
}

// quota is a token bucket that remembers its calls.
type quota struct {
	bucket *rate.Limiter
	calls  []time.Time
}

func (q *quota) take() bool {
	q.calls = append(q.calls, time.Now())
	return q.bucket.Allow()
}

func (q *quota) usage(api, source string) cloudfake.Usage {
	return cloudfake.Usage{API: api, Calls: slices.Clone(q.calls), PerMinute: 60 * float64(q.bucket.Limit()), Source: source}
}

// New returns a cloud with no machines.
func New() *Cloud {
	return &Cloud{
		machines:   map[string]*machine{},
		principals: map[string]principal{},
		sts:        quota{bucket: rate.NewLimiter(600, 600)},
		ec2:        quota{bucket: rate.NewLimiter(20, 100)},
	}
}

func (*Cloud) Kind() string { return cloud.AWS }

func (*Cloud) Scope() cloud.Scope {
	return cloud.Scope{Account: account, Region: region, MemberOf: "autoscaling-group/" + group}
}

// DMI is that of a Nitro instance.
func (*Cloud) DMI() map[string]string {
	return map[string]string{
		"sys_vendor":        "Amazon EC2\n",
		"bios_vendor":       "Amazon EC2\n",
		"bios_version":      "1.0\n",
		"board_vendor":      "Amazon EC2\n",
		"chassis_asset_tag": "Amazon EC2\n",
		"product_name":      "m7i.large\n",
	}
}

func (c *Cloud) Launch(spec cloudfake.Machine) (cloud.ID, cloud.Instance) {
	random := make([]byte, 8)
	rand.Read(random)
	created := time.Now().Add(-spec.Age).UTC().Truncate(time.Second)
	m := &machine{
		id:          "i-0" + hex.EncodeToString(random),
		state:       cloud.Running,
		addresses:   slices.Clone(spec.Addresses),
		created:     created,
		launched:    created,
		outsider:    spec.Outsider,
		tokenSecret: rand.Text(),
	}
	if spec.Name != "" {
		m.dnsName = spec.Name + "." + region + ".compute.internal"
	}
	instance := cloud.Instance{
		State:          cloud.Running,
		Account:        account,
		Region:         region,
		Name:           m.id,
		PrivateDNSName: m.dnsName,
		ProviderID:     "aws:///" + zone + "/" + m.id,
		Created:        created,
	}
	for _, family := range m.families() {
		instance.Addresses = append(instance.Addresses, family[:min(len(family), 1)]...)
	}
	if !m.outsider {
		instance.Groups = []string{"autoscaling-group/" + group, "instance-profile/" + profile}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.machines[m.id] = m
	return cloud.ID(account + "/" + region + "/" + m.id), instance
}

// families returns the IPv4 and the IPv6 addresses. The first of each is the primary one.
func (m *machine) families() [2][]netip.Addr {
	return [2][]netip.Addr{
		slices.DeleteFunc(slices.Clone(m.addresses), netip.Addr.Is6),
		slices.DeleteFunc(slices.Clone(m.addresses), netip.Addr.Is4),
	}
}

// machine needs c.mu.
func (c *Cloud) machine(id cloud.ID) *machine {
	m, ok := c.machines[filepath.Base(string(id))]
	if !ok {
		panic(fmt.Sprintf("%s was never launched", id))
	}
	return m
}

func (c *Cloud) SetState(id cloud.ID, state cloud.State) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.machine(id)
	if m.state == cloud.Stopped && state == cloud.Running {
		m.launched = time.Now().UTC().Truncate(time.Second)
	}
	m.state = state
}

func (c *Cloud) SetAddresses(id cloud.ID, addresses ...netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.machine(id).addresses = slices.Clone(addresses)
}

func (c *Cloud) SetFault(fault cloudfake.Fault) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fault = fault
}

// Access gives the server keys that do not expire, and shuts the SDK's other sources.
func (c *Cloud) Access(url, dir string) (cloud.Settings, []string, error) {
	c.mu.Lock()
	keys := c.issue(account, "spirelet-server", "server", 100*365*24*time.Hour)
	c.mu.Unlock()
	config := filepath.Join(dir, "aws-config")
	return cloud.Settings{APIEndpoint: url, ProofEndpoint: url}, []string{
		"AWS_ACCESS_KEY_ID=" + keys.ID,
		"AWS_SECRET_ACCESS_KEY=" + keys.Secret,
		"AWS_SESSION_TOKEN=" + keys.Token,
		"AWS_CONFIG_FILE=" + config,
		"AWS_SHARED_CREDENTIALS_FILE=" + config,
		"AWS_EC2_METADATA_DISABLED=true",
		"AWS_PROFILE=",
		"AWS_CA_BUNDLE=",
	}, os.WriteFile(config, nil, 0o600)
}

func (c *Cloud) Usage() []cloudfake.Usage {
	c.mu.Lock()
	defer c.mu.Unlock()
	return []cloudfake.Usage{
		c.ec2.usage("ec2:DescribeInstances", "https://docs.aws.amazon.com/ec2/latest/devguide/ec2-api-throttling.html"),
		c.sts.usage("sts:GetCallerIdentity", "https://docs.aws.amazon.com/IAM/latest/UserGuide/reference_iam-quotas.html"),
	}
}
