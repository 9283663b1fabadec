// Package azure is a fake Azure: the metadata service of each VM, Entra ID,
// Resource Manager, and the repository of Microsoft's issuing certificates.
// It shares no code with the prover or the verifier, but for the form of an ID.
package azure

import (
	"crypto/rand"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	subscription = "5f0c3a1e-7b2d-4c69-9e14-8a6d2b7c4f30"
	region       = "westeurope"
	// Azure keeps the case of names, and ignores it.
	group       = "Cluster_Nodes"
	uniformSet  = "Workers"
	flexibleSet = "Flexible"
)

// Layout is how a VM is managed.
type Layout int

// The layouts. Cloud.Scope holds the uniform scale set alone.
const (
	Uniform Layout = iota
	Flexible
	Standalone
)

// Cloud is one resource group, with a uniform and a flexible scale set.
type Cloud struct {
	mu        sync.Mutex
	vms       map[cloud.ID]*vm
	places    map[string]*vm // by resource ID, in lower case
	instances int
	authority *authority
	secret    string
	tokens    map[string]time.Time
	fault     cloudfake.Fault
	reads     *rate.Limiter
	calls     map[quota][]time.Time
}

var _ cloudfake.Cloud = (*Cloud)(nil)

type vm struct {
	uuid, name, computerName, resourceID string

	layout      Layout
	specialized bool
	created     time.Time
	state       cloud.State
	addresses   []netip.Addr

	reads, metadataRequests *rate.Limiter
	// metadataFaults are the statuses of the next replies, and stale counts the documents to repeat.
	metadataFaults []int
	stale          int
	lastDocument   []byte
}

// New returns a cloud with no VMs.
func New() *Cloud {
	return &Cloud{
		vms:       map[cloud.ID]*vm{},
		places:    map[string]*vm{},
		authority: newAuthority(),
		secret:    rand.Text(),
		tokens:    map[string]time.Time{},
		reads:     rate.NewLimiter(25, 250),
		calls:     map[quota][]time.Time{},
	}
}

func (*Cloud) Kind() string { return cloud.Azure }

func (*Cloud) Scope() cloud.Scope {
	return cloud.Scope{Account: subscription, Region: region, MemberOf: strings.ToLower("scale-set/" + group + "/" + uniformSet)}
}

func (*Cloud) DMI() map[string]string {
	return map[string]string{
		"sys_vendor":        "Microsoft Corporation\n",
		"product_name":      "Virtual Machine\n",
		"chassis_asset_tag": "7783-7084-3265-9085-8269-3286-77\n",
	}
}

// Launch adds a VM to the uniform scale set. An outsider stands alone beside it.
func (c *Cloud) Launch(machine cloudfake.Machine) (cloud.ID, cloud.Instance) {
	if machine.Outsider {
		return c.LaunchAs(Standalone, machine)
	}
	return c.LaunchAs(Uniform, machine)
}

// LaunchAs starts a VM. Outside the uniform scale set, it replaces one of the same name.
func (c *Cloud) LaunchAs(layout Layout, machine cloudfake.Machine) (cloud.ID, cloud.Instance) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v := &vm{
		uuid: newUUID(), name: machine.Name, computerName: machine.Name, layout: layout, specialized: machine.Specialized,
		resourceID: resourceID("Microsoft.Compute/virtualMachines", machine.Name),
		created:    time.Now().Add(-machine.Age).UTC().Truncate(time.Second),
		state:      cloud.Running, addresses: slices.Clone(machine.Addresses),
		reads: rate.NewLimiter(rate.Every(time.Minute/12), 36), metadataRequests: rate.NewLimiter(5, 5),
	}
	var groups []string
	switch layout {
	case Uniform:
		number := strconv.Itoa(c.instances)
		c.instances++
		v.name, v.resourceID = uniformSet+"_"+number, scaleSetID(uniformSet)+"/virtualMachines/"+number
		groups = []string{c.Scope().MemberOf}
	case Flexible:
		c.places[strings.ToLower(scaleSetID(flexibleSet)+"/virtualMachines/"+v.name)] = v
		groups = []string{strings.ToLower("scale-set/" + group + "/" + flexibleSet)}
	case Standalone:
		v.computerName = "host-" + v.uuid[:8]
	}
	if v.specialized {
		v.computerName = "imaged-host"
	}
	id := cloud.ID(azurewire.VM{Resource: must(azurewire.ParseResource(v.resourceID)), UUID: v.uuid}.ID())
	c.vms[id], c.places[strings.ToLower(v.resourceID)] = v, v
	return id, cloud.Instance{
		State: cloud.Running, Account: subscription, Region: region, Name: strings.ToLower(machine.Name),
		ProviderID: "azure://" + strings.Replace(v.resourceID, group, strings.ToLower(group), 1),
		Addresses:  slices.Clone(machine.Addresses), Created: v.created,
		Groups: append(groups, strings.ToLower("resource-group/"+group)),
	}
}

// SetState changes a VM's state. As in Azure, Resource Manager answers alike
// for one that is Gone and one that is Unlisted.
func (c *Cloud) SetState(id cloud.ID, state cloud.State) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.vms[id].state = state
}

func (c *Cloud) SetAddresses(id cloud.ID, addresses ...netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.vms[id].addresses = slices.Clone(addresses)
}

func (c *Cloud) SetFault(fault cloudfake.Fault) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fault = fault
}

func (c *Cloud) API() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /"+tenant+"/v2.0/.well-known/openid-configuration", serveDiscovery)
	mux.HandleFunc("POST /"+tenant+"/oauth2/v2.0/token", c.serveToken)
	mux.HandleFunc("GET "+repositoryPath+"/{file}", c.serveIssuer)
	mux.HandleFunc("/subscriptions/", c.serveResource)
	return mux
}

func (c *Cloud) Access(url, dir string) (cloud.Settings, []string, error) {
	settings := cloud.Settings{
		APIEndpoint: url, LoginEndpoint: url, ProofEndpoint: url + repositoryPath,
		SignerCAFile: filepath.Join(dir, "azure-signer-ca.pem"),
	}
	env := []string{
		// The rest of the SDK's chain would ask a real metadata service.
		"AZURE_TOKEN_CREDENTIALS=EnvironmentCredential",
		"AZURE_TENANT_ID=" + tenant, "AZURE_CLIENT_ID=" + client, "AZURE_CLIENT_SECRET=" + c.secret,
	}
	root := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.authority.root.certificate.Raw})
	return settings, env, os.WriteFile(settings.SignerCAFile, root, 0o644)
}

func resourceID(kind, name string) string {
	return "/subscriptions/" + subscription + "/resourceGroups/" + group + "/providers/" + kind + "/" + name
}

func scaleSetID(name string) string {
	return resourceID("Microsoft.Compute/virtualMachineScaleSets", name)
}

func newUUID() string {
	var b [16]byte
	must(rand.Read(b[:]))
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// object is JSON, spelt here as Azure's reference spells it and not by the types under test.
type object = map[string]any

func reply(w http.ResponseWriter, status int, body object) {
	w.Header().Set("Content-Type", "application/json; charset=utf-8")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the caller has hung up
}

// must is for what only a mistake in a test or in the fake can make fail.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
