// Package cloudfake declares what tests and the lab need of a fake cloud. The
// fakes, in the packages below, do the real cryptography and are as strict as
// the real services. They open no socket themselves.
package cloudfake

import (
	"net/http"
	"net/netip"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// Cloud is one account in one region. Its methods are safe for concurrent use,
// and take the time from the time package, so they run in simulated time too.
type Cloud interface {
	Kind() string
	// Scope is that of a pool which holds every machine but the outsiders.
	Scope() cloud.Scope
	// DMI returns the content of /sys/class/dmi/id on its machines, by file name.
	DMI() map[string]string

	// Launch starts a machine, and returns what the API should say of it.
	Launch(Machine) (cloud.ID, cloud.Instance)
	// SetState stops, starts or terminates a machine, or hides it from the API.
	SetState(cloud.ID, cloud.State)
	SetAddresses(cloud.ID, ...netip.Addr)

	// Metadata serves one machine's metadata service, over plain HTTP.
	Metadata(cloud.ID) http.Handler
	// API serves everything that the server calls, over HTTPS.
	API() http.Handler
	// Access returns the settings, but for TLSCAFile, and the environment with
	// which a server reaches API at url and nothing else. It writes the files
	// that they name into dir.
	Access(url, dir string) (settings cloud.Settings, env []string, err error)

	// SetFault makes the API misbehave, until it is set to NoFault.
	SetFault(Fault)
	// Usage returns every API's calls so far.
	Usage() []Usage
}

// Machine describes one to launch.
type Machine struct {
	// Name is the VM's name. On AWS it is the first label of the private DNS name.
	Name      string
	Addresses []netip.Addr
	// Age is how long ago it was created.
	Age time.Duration
	// Outsider puts it in the account and region, but in no pool.
	Outsider bool
	// Specialized, on Azure, makes it from an image that was not generalized, so that it has no osProfile.
	Specialized bool
}

// Fault is a way in which the API that describes instances misbehaves.
type Fault int

// The faults, each answered as the vendor documents it.
const (
	NoFault Fault = iota
	Throttled
	Failing
	// Paged gives one item a page, and empty pages where the real API may.
	Paged
)

// Usage is the load on one of the cloud's quotas.
type Usage struct {
	API string
	// Calls are the times of the requests, each repeated as often as it counts against the quota.
	Calls []time.Time
	// PerMinute is the default quota, and Source where it is documented.
	PerMinute float64
	Source    string
}
