package gcp

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// resource is an instance, in the API's format.
type resource struct {
	ID      string    `json:"id"`
	Name    string    `json:"name"`
	Status  string    `json:"status"`
	Created time.Time `json:"creationTimestamp"`
	Disks   []struct {
		Boot   bool   `json:"boot"`
		Source string `json:"source"`
	} `json:"disks"`
	ServiceAccounts []struct {
		Email string `json:"email"`
	} `json:"serviceAccounts"`
	Interfaces []struct {
		IPv4         netip.Addr `json:"networkIP"`
		IPv6         netip.Addr `json:"ipv6Address"`
		ExternalIPv6 []struct {
			Address netip.Addr `json:"externalIpv6"`
		} `json:"ipv6AccessConfigs"`
	} `json:"networkInterfaces"`

	// These are set by addBootDisks.
	imaged     time.Time
	diskHidden bool
}

// describe returns all but the instance's groups, since an instance's own record of those can be forged.
func (r resource) describe(at place) (cloud.Instance, error) {
	if !nameForm.MatchString(r.Name) || r.Status == "" || r.Created.IsZero() {
		return cloud.Instance{}, errors.New("it lacks a valid name, status or time of creation")
	}
	instance := cloud.Instance{
		State:      r.state(),
		Account:    at.project,
		Region:     at.region(),
		Name:       r.Name,
		ProviderID: "gce://" + at.project + "/" + at.zone + "/" + r.Name,
		Addresses:  r.addresses(),
		Created:    r.Created.UTC(),
		Imaged:     r.imaged,
		DiskHidden: r.diskHidden,
	}
	for _, account := range r.ServiceAccounts {
		instance.Groups = append(instance.Groups, accountPrefix+account.Email)
	}
	return instance, nil
}

// state is never Gone: TERMINATED is Compute Engine's word for stopped.
func (r resource) state() cloud.State {
	switch r.Status {
	case "PENDING", "PROVISIONING", "STAGING", "RUNNING", "PENDING_STOP":
		return cloud.Running
	}
	return cloud.Stopped
}

// addresses are those that the cloud controller manager reports as internal
// for the first interface. For IPv6 that may be an external one.
func (r resource) addresses() []netip.Addr {
	if len(r.Interfaces) == 0 {
		return nil
	}
	first := r.Interfaces[0]
	for _, external := range first.ExternalIPv6 {
		first.IPv6 = cmp.Or(first.IPv6, external.Address)
	}
	var addresses []netip.Addr
	for _, address := range []netip.Addr{first.IPv4, first.IPv6} {
		if address.IsValid() {
			addresses = append(addresses, address)
		}
	}
	return addresses
}
