// Package cloud is what the server knows of a virtual machine, in the same
// terms for every cloud. It also caches and paces the lookups of instances.
package cloud

import (
	"context"
	"encoding/json"
	"net/http"
	"net/netip"
	"time"

	"github.com/spirelet/spirelet/pkg/attest"
)

// The kinds of cloud evidence.
const (
	AWS   = "aws"
	GCP   = "gcp"
	Azure = "azure"
)

// Kinds lists the clouds.
func Kinds() []string { return []string{AWS, GCP, Azure} }

// ID names one instance for ever, and holds all that is needed to look it up.
// It is stored in SPIRE IDs, so it is one to four segments of [a-z0-9._-] joined by "/":
//
//	aws:   ACCOUNT/REGION/INSTANCE-ID
//	gcp:   PROJECT/ZONE/INSTANCE-ID (the number)
//	azure: SUBSCRIPTION/VM-ID/LOCATOR (the resource's path, encoded)
type ID string

// State is what the cloud says of an instance.
type State int

// The states.
const (
	// Unlisted is an instance that the API does not know: it is very new, or long gone.
	Unlisted State = iota
	// Running includes one that is starting.
	Running
	Stopped
	// Gone is terminated or deleted, as the cloud itself reports.
	Gone
	// NotFound is one that is too old to be Unlisted, on a cloud that keeps no record
	// of deleted instances. A live one may get that answer too, for a moment.
	NotFound
)

// Missing reports whether the API did not show the instance.
func (s State) Missing() bool { return s == Unlisted || s == NotFound }

const (
	// AbsenceDelay is how long an instance must stay missing to be Absent.
	AbsenceDelay = 30 * time.Second
	// MaxSkew is how far the time in a proof from Google may be from the server's clock.
	MaxSkew = 5 * time.Minute
)

// Instance is the cloud API's description of a machine. Nothing in it comes from the machine.
type Instance struct {
	State State
	// Absent is set by the Directory once the instance was missing from every answer for AbsenceDelay.
	Absent bool
	// Account is the AWS account, GCP project or Azure subscription.
	Account, Region string
	// Name is the node name that the cloud's controller manager expects; on AWS, the instance ID.
	Name string
	// PrivateDNSName is AWS's other choice of name. It may be empty just after a launch.
	PrivateDNSName string
	ProviderID     string
	// Addresses are the primary ones of the primary interface, IPv4 first. Others may be pods'.
	Addresses []netip.Addr
	// Created is the first launch, which a stop and start does not change.
	Created time.Time
	// Imaged is when its boot disk was made from an image, on Google Cloud. It is zero
	// for any other disk, and if DiskHidden: the server has no right to read it.
	Imaged     time.Time
	DiskHidden bool
	// Groups are memberships that a machine cannot grant itself:
	//
	//	aws:   autoscaling-group/NAME, instance-profile/NAME
	//	gcp:   instance-group/NAME, service-account/EMAIL
	//	azure: scale-set/RESOURCE-GROUP/NAME, resource-group/NAME (in lower case)
	Groups []string
}

// Scope is where one pool's machines are. A provider asks about no others.
type Scope struct {
	Account, Region string
	// MemberOf is one of Instance.Groups.
	MemberOf string
}

// Settings say how to reach one cloud. The zero value is its public partition.
type Settings struct {
	// Partition is "aws-cn", "aws-us-gov", "usgovernment" or "china"; on GCP, the universe domain.
	Partition string
	// APIEndpoint replaces the URL of EC2, Compute Engine or Resource Manager,
	// and ProofEndpoint that of STS, Google's signing keys or Azure's issuing
	// certificates. On AWS, "{region}" in either stands for the region.
	APIEndpoint, ProofEndpoint string
	// LoginEndpoint replaces the URL of Microsoft Entra ID.
	LoginEndpoint string
	// TLSCAFile adds roots for those endpoints, and SignerCAFile for Azure's attested documents.
	TLSCAFile, SignerCAFile string
}

// Config is what a provider is made from. The server's credentials come from the vendor SDK's usual chain.
type Config struct {
	Settings
	Scopes []Scope
	// Client makes every request, those for credentials too. It trusts TLSCAFile, and follows no redirect.
	Client *http.Client
}

// A Provider is one cloud, as the server sees it. Its errors are an
// *attest.Refusal when the caller is at fault; any other error may be temporary.
type Provider interface {
	// Verify returns the instance that made proof for binding. Anything that
	// reaches that instance's metadata service can make one. Evidence from
	// outside every scope is refused, where possible before any request.
	Verify(ctx context.Context, evidence, proof json.RawMessage, binding attest.Binding) (ID, error)
	// Describe asks about at most Limits().Batch instances, in as few requests
	// as the API allows. One that is missing from the result is Unlisted.
	Describe(ctx context.Context, ids []ID) (map[ID]Instance, error)
	// ParseID reads an instance as an operator names it: by its ID here, or by
	// the cloud's own identifier if the scopes leave no doubt.
	ParseID(ctx context.Context, text string) (ID, error)
	Limits() Limits
}

// A Rememberer is a Provider whose Verify asks the API about an instance that
// it has not seen. Told of the enrolled ones, it needs no API for them after a restart.
type Rememberer interface {
	Remember(ID)
}

// Limits keep the server within a cloud's default quotas.
type Limits struct {
	// Batch is the most instances for one Describe.
	Batch int
	// Interval is the least time between two calls of Describe, on average,
	// that uses a quarter of the tightest quota or less.
	Interval time.Duration
	// ProofInterval is the same for Verify, if each call of it makes a request.
	ProofInterval time.Duration
}
