package azure

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const providerPrefix = "azure://"

var scaleSetID = regexp.MustCompile(`^/subscriptions/[^/]+/resourcegroups/([^/]+)/providers/microsoft\.compute/virtualmachinescalesets/([^/]+)$`)

// machine is Resource Manager's description of a VM, in a scale set or not.
type machine struct {
	ID, Name, Location string
	Properties         struct {
		VMID              string
		ProvisioningState string
		TimeCreated       time.Time
		// OSProfile is nil if the image is a specialized one.
		OSProfile *struct{ ComputerName string }
		// VirtualMachineScaleSet is set in a flexible scale set.
		VirtualMachineScaleSet struct{ ID string }
		NetworkProfile         struct{ NetworkInterfaces []networkInterface }
		InstanceView           struct{ Statuses []struct{ Code string } }
	}
}

type networkInterface struct {
	ID         string
	Properties struct {
		Primary          bool
		IPConfigurations []struct {
			Properties struct {
				Primary          bool
				PrivateIPAddress netip.Addr
			}
		}
	}
}

// check keeps a reply that lacks something from being taken for another VM's.
func (m machine) check() error {
	if _, err := azurewire.ParseResource(m.ID); err != nil {
		return fmt.Errorf("the reply is malformed: %w", err)
	}
	if !azurewire.IsUUID(strings.ToLower(m.Properties.VMID)) || m.Name == "" || m.Location == "" {
		return errors.New("the reply is malformed: it lacks the vmId, name or location")
	}
	return nil
}

// is also requires the resource ID to be the VM's own and not an alias, which would
// give it a second ID. A flexible scale set's VM named "7" would have one.
func (m machine) is(vm azurewire.VM) bool {
	own, _ := azurewire.ParseResource(m.ID) // passed check
	name := vm.Name
	if vm.ScaleSet != "" {
		name = vm.ScaleSet + "_" + vm.Name
	}
	return strings.EqualFold(m.Properties.VMID, vm.UUID) && own == vm.Resource && strings.EqualFold(m.Name, name)
}

// describe gives all but the addresses. Name and provider ID follow cloud-provider-azure.
func (m machine) describe(r azurewire.Resource) cloud.Instance {
	segments := strings.Split(m.ID, "/")
	segments[2], segments[4] = r.Subscription, r.Group
	instance := cloud.Instance{
		State:      m.state(),
		Account:    r.Subscription,
		Region:     strings.ToLower(strings.ReplaceAll(m.Location, " ", "")),
		Name:       r.Name,
		ProviderID: providerPrefix + strings.Join(segments, "/"),
		Created:    m.Properties.TimeCreated.UTC(),
	}
	group, set := r.Group, r.ScaleSet
	if flexible := scaleSetID.FindStringSubmatch(strings.ToLower(m.Properties.VirtualMachineScaleSet.ID)); flexible != nil {
		group, set = flexible[1], flexible[2]
	}
	if set != "" {
		instance.Name = strings.ToLower(m.nameInScaleSet())
		instance.Groups = []string{azurewire.ScaleSetGroup(group, set)}
	}
	instance.Groups = append(instance.Groups, azurewire.ResourceGroup(r.Group))
	return instance
}

// nameInScaleSet never takes the instance view's computerName: the guest
// reports that, and all VMs from one specialized image have the same.
func (m machine) nameInScaleSet() string {
	if profile := m.Properties.OSProfile; profile != nil {
		return profile.ComputerName
	}
	return strings.ReplaceAll(m.Name, "_", "-") // SCALE-SET_NUMBER is no node name
}

func (m machine) deleting() bool {
	return strings.EqualFold(m.Properties.ProvisioningState, "Deleting")
}

// state is Running unless Azure says otherwise: a VM that is being created has
// no power state yet. A deletion can fail, so it frees no name until it is done.
func (m machine) state() cloud.State {
	if m.deleting() {
		return cloud.Stopped
	}
	for _, status := range m.Properties.InstanceView.Statuses {
		switch strings.ToLower(status.Code) {
		case "powerstate/stopping", "powerstate/stopped", "powerstate/deallocating", "powerstate/deallocated":
			return cloud.Stopped
		}
	}
	return cloud.Running
}

// primary picks a VM's primary interface. An only one need not be marked.
func primary(all []networkInterface, of azurewire.Resource) (networkInterface, error) {
	for _, n := range all {
		if n.ID != "" && (n.Properties.Primary || len(all) == 1) {
			return n, nil
		}
	}
	return networkInterface{}, fmt.Errorf("%s has no primary interface in Resource Manager", of.Path())
}

// addresses returns the primary address and the first of IPv6, which Azure never
// marks as primary. The other configurations may be pods'.
func (n networkInterface) addresses() []netip.Addr {
	var v4, v6 []netip.Addr
	all := n.Properties.IPConfigurations
	for _, configuration := range all {
		switch address := configuration.Properties.PrivateIPAddress; {
		case address.Is4() && v4 == nil && (configuration.Properties.Primary || len(all) == 1):
			v4 = []netip.Addr{address}
		case address.Is6() && v6 == nil:
			v6 = []netip.Addr{address}
		}
	}
	return append(v4, v6...)
}
