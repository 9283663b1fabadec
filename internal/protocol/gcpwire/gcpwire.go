// Package gcpwire holds the formats that the Compute Engine prover and verifier share.
package gcpwire

import (
	"encoding/hex"
	"fmt"
	"regexp"
	"strings"
)

// MaxToken bounds an identity token. Real ones have about 1,100 bytes.
const MaxToken = 8 << 10

// Evidence is the instance that a machine claims to be, as Instance.String writes it.
type Evidence struct {
	Instance string `json:"instance"`
}

// Proof is an identity token in the full format, for the binding's Audience.
type Proof struct {
	Token string `json:"token"`
}

// Audience returns the audience of the token for binding. No other service accepts it.
func Audience(binding [32]byte) string { return "spirelet:" + hex.EncodeToString(binding[:]) }

// Instance identifies one VM permanently. A VM's name does not, because instance groups reuse
// names.
type Instance struct {
	Project, Zone, Number string
}

var (
	projectForm = regexp.MustCompile(`^([a-z0-9][a-z0-9.-]{0,62}:)?[a-z][a-z0-9-]{0,62}$`)
	zoneForm    = regexp.MustCompile(`^[a-z][a-z0-9-]{0,50}-[a-z0-9]{1,10}$`)
	numberForm  = regexp.MustCompile(`^[1-9][0-9]{0,19}$`)
)

// IsProject reports whether text is a project's ID, as opposed to its number or title.
func IsProject(text string) bool { return projectForm.MatchString(text) }

// IsZone reports whether text has the form of a zone's name.
func IsZone(text string) bool { return zoneForm.MatchString(text) }

// Check makes sure that every part is safe in a URL, a list filter and a SPIFFE ID.
func (i Instance) Check() error {
	switch {
	case !IsProject(i.Project):
		return fmt.Errorf("%.80q is not a project ID", i.Project)
	case !IsZone(i.Zone):
		return fmt.Errorf("%.80q is not a zone", i.Zone)
	case !numberForm.MatchString(i.Number):
		return fmt.Errorf("%.80q is not an instance's numeric ID", i.Number)
	}
	return nil
}

// String returns PROJECT/ZONE/NUMBER. A SPIFFE ID cannot hold the colon of a
// project such as "example.com:name", so that becomes "_", which no project has.
func (i Instance) String() string {
	return strings.ReplaceAll(i.Project, ":", "_") + "/" + i.Zone + "/" + i.Number
}

// Parse reads what String writes.
func Parse(text string) (Instance, error) {
	parts := strings.SplitN(text, "/", 3)
	if len(parts) != 3 {
		return Instance{}, fmt.Errorf("%.80q is not PROJECT/ZONE/INSTANCE-ID", text)
	}
	instance := Instance{Project: strings.ReplaceAll(parts[0], "_", ":"), Zone: parts[1], Number: parts[2]}
	return instance, instance.Check()
}
