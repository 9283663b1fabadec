package azure

import (
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

type quota struct {
	api       string
	perMinute float64
	source    string
}

const (
	managerLimits = "https://learn.microsoft.com/azure/azure-resource-manager/management/request-limits-and-throttling"
	computeLimits = "https://learn.microsoft.com/azure/virtual-machines/compute-throttling-limits"
)

var (
	managerReads  = quota{"Resource Manager reads", 25 * 60, managerLimits}
	vmReads       = quota{"Compute: low cost get VM", 8000, computeLimits}
	scaleSetReads = quota{"Compute: get scale set VMs", 2000, computeLimits}
	networkReads  = quota{"Network reads", 10_000 / 5, managerLimits}
)

func (c *Cloud) Usage() []cloudfake.Usage {
	c.mu.Lock()
	defer c.mu.Unlock()
	var usage []cloudfake.Usage
	for _, q := range []quota{managerReads, vmReads, scaleSetReads, networkReads} {
		usage = append(usage, cloudfake.Usage{API: q.api, Calls: slices.Clone(c.calls[q]), PerMinute: q.perMinute, Source: q.source})
	}
	return usage
}

func (c *Cloud) count(q quota) { c.calls[q] = append(c.calls[q], time.Now()) }

func (c *Cloud) serveResource(w http.ResponseWriter, r *http.Request) {
	status, body := c.answerResource(r)
	if status == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "17")
	}
	reply(w, status, body)
}

func failure(status int, code, message string) (int, object) {
	return status, object{"error": object{"code": code, "message": message}}
}

func (c *Cloud) answerResource(r *http.Request) (int, object) {
	c.mu.Lock()
	defer c.mu.Unlock()
	token, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	expires, issued := c.tokens[token]
	switch {
	case !issued:
		return failure(http.StatusUnauthorized, "InvalidAuthenticationToken", "The access token is invalid.")
	case time.Now().After(expires):
		return failure(http.StatusUnauthorized, "ExpiredAuthenticationToken", "The access token has expired.")
	}
	c.count(managerReads)
	path := strings.ToLower(r.URL.Path)
	switch {
	case c.fault == cloudfake.Throttled || !c.reads.Allow():
		return failure(http.StatusTooManyRequests, "SubscriptionRequestsThrottled", "Number of 'read' requests for the subscription exceeded the limit.")
	case c.fault == cloudfake.Failing:
		return failure(http.StatusInternalServerError, "InternalServerError", "Encountered internal server error.")
	case !r.URL.Query().Has("api-version"):
		return failure(http.StatusBadRequest, "MissingApiVersionParameter", "The api-version query parameter is required for all requests.")
	case !strings.HasPrefix(path, "/subscriptions/"+subscription+"/"):
		return failure(http.StatusNotFound, "SubscriptionNotFound", "The subscription could not be found.")
	case r.Method != http.MethodGet || !strings.HasPrefix(path, strings.ToLower("/subscriptions/"+subscription+"/resourceGroups/"+group+"/")):
		return failure(http.StatusForbidden, "AuthorizationFailed", "The client does not have authorization to perform this action over this scope.")
	}
	if owner, ok := strings.CutSuffix(path, "/networkinterfaces"); ok {
		return c.listInterfaces(r, c.listed(owner))
	}
	if name, ok := strings.CutPrefix(path, strings.ToLower(resourceID(interfaceKind, ""))); ok {
		return c.getInterface(name)
	}
	return c.getVM(r, path)
}

func (c *Cloud) listed(path string) *vm {
	if v := c.places[strings.ToLower(path)]; v != nil && (v.state == cloud.Running || v.state == cloud.Stopped) {
		return v
	}
	return nil
}

func (c *Cloud) getVM(r *http.Request, path string) (int, object) {
	q, missing := vmReads, "ResourceNotFound"
	viaScaleSet := strings.Contains(path, "/virtualmachinescalesets/")
	if viaScaleSet {
		q, missing = scaleSetReads, "NotFound"
	}
	c.count(q)
	v := c.listed(path)
	if v == nil {
		return failure(http.StatusNotFound, missing, "The entity was not found.")
	}
	if !v.reads.Allow() {
		return failure(http.StatusTooManyRequests, "OperationNotAllowed", "The server rejected the request because too many requests have been received.")
	}
	var references []object
	for _, n := range v.interfaces() {
		reference := object{"id": n["id"]}
		if v.layout != Uniform {
			reference["properties"] = object{"primary": n["properties"].(object)["primary"]}
		}
		references = append(references, reference)
	}
	properties := object{
		"vmId": v.uuid, "provisioningState": "Succeeded",
		"osProfile": object{"computerName": v.computerName}, "networkProfile": object{"networkInterfaces": references},
	}
	if v.specialized {
		delete(properties, "osProfile")
	}
	if r.URL.Query().Get("api-version") >= "2021-11-01" {
		properties["timeCreated"] = v.created.Format("2006-01-02T15:04:05.0000000-07:00")
	}
	if r.URL.Query().Get("$expand") == "instanceView" {
		power := "PowerState/running"
		if v.state == cloud.Stopped {
			power = "PowerState/deallocated"
		}
		properties["instanceView"] = object{"computerName": v.computerName, "statuses": []object{{"code": "ProvisioningState/succeeded"}, {"code": power}}}
	}
	id := v.resourceID
	if v.layout == Flexible {
		properties["virtualMachineScaleSet"] = object{"id": scaleSetID(flexibleSet)}
		if viaScaleSet {
			id = scaleSetID(flexibleSet) + "/virtualMachines/" + v.name
		}
	}
	// Compute is known to give the resource group in capitals.
	return http.StatusOK, object{"id": strings.Replace(id, group, strings.ToUpper(group), 1), "name": v.name, "location": region, "properties": properties}
}

const interfaceKind = "Microsoft.Network/networkInterfaces"

func (c *Cloud) getInterface(name string) (int, object) {
	c.count(networkReads)
	owner, _, _ := strings.Cut(name, "-nic-")
	if v := c.listed(resourceID("Microsoft.Compute/virtualMachines", owner)); v != nil {
		for _, n := range v.interfaces() {
			if strings.EqualFold(n["name"].(string), name) {
				return http.StatusOK, n
			}
		}
	}
	return failure(http.StatusNotFound, "ResourceNotFound", "The resource was not found.")
}

func (c *Cloud) listInterfaces(r *http.Request, v *vm) (int, object) {
	c.count(networkReads)
	query := r.URL.Query()
	if query.Get("api-version") != "2018-10-01" {
		return failure(http.StatusBadRequest, "NoRegisteredProviderFound", "No registered resource provider found for this API version.")
	}
	if v == nil || v.layout != Uniform {
		return failure(http.StatusNotFound, "NotFound", "The resource was not found.")
	}
	all := v.interfaces()
	if c.fault != cloudfake.Paged {
		return http.StatusOK, object{"value": all}
	}
	pages := [][]object{all[:1], {}, all[1:]}
	number, _ := strconv.Atoi(query.Get("$skiptoken")) // the first page has none
	if number < 0 || number >= len(pages) {
		return failure(http.StatusBadRequest, "InvalidSkipToken", "The skip token is invalid.")
	}
	page := object{"value": pages[number]}
	if number+1 < len(pages) {
		query.Set("$skiptoken", strconv.Itoa(number+1))
		page["nextLink"] = "https://" + r.Host + r.URL.EscapedPath() + "?" + query.Encode()
	}
	return http.StatusOK, page
}

// interfaces puts a second interface and a pod's address first, to catch a reader that takes the first.
func (v *vm) interfaces() []object {
	configurations := []object{ipConfiguration(netip.MustParseAddr("198.51.100.2"), false)}
	for i, address := range v.addresses {
		configurations = append(configurations, ipConfiguration(address, i == 0 && address.Is4()))
	}
	if len(v.addresses) == 0 {
		configurations = nil
	}
	return []object{
		v.networkInterface("storage", false, []object{ipConfiguration(netip.MustParseAddr("198.51.100.1"), true)}),
		v.networkInterface("main", true, configurations),
	}
}

func (v *vm) networkInterface(role string, primary bool, configurations []object) object {
	name := v.name + "-nic-" + role
	id := resourceID(interfaceKind, name)
	if v.layout == Uniform {
		id = v.resourceID + "/networkInterfaces/" + name
	}
	return object{"id": id, "name": name, "properties": object{"primary": primary, "ipConfigurations": configurations}}
}

func ipConfiguration(address netip.Addr, primary bool) object {
	version := "IPv4"
	if address.Is6() {
		version = "IPv6"
	}
	return object{"properties": object{"primary": primary, "privateIPAddress": address, "privateIPAddressVersion": version}}
}
