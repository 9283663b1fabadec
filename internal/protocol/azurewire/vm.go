package azurewire

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Resource is a VM's path in Resource Manager. Azure ignores case, so all of it is in lower case.
type Resource struct {
	Subscription, Group string
	// ScaleSet is set only in a uniform scale set, where Name is the instance's number.
	ScaleSet, Name string
}

// VM identifies one machine permanently: a resource path can be reused by another machine, but a
// UUID cannot.
type VM struct {
	Resource
	UUID string
}

const (
	uuidPattern = `[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}`
	namePattern = `[a-z0-9](?:[a-z0-9._-]{0,78}[a-z0-9_])?`
	maxGroup    = 90
	// separator joins a locator's parts. In a part, a dot is always followed by two hex digits.
	separator = ".."
)

var (
	uuid       = regexp.MustCompile(`^` + uuidPattern + `$`)
	resourceID = regexp.MustCompile(`^/subscriptions/(` + uuidPattern + `)/resourcegroups/([^/]+)/providers/microsoft\.compute/` +
		`(?:virtualmachinescalesets/(` + namePattern + `)/)?virtualmachines/(` + namePattern + `)$`)
)

// IsUUID reports whether text is a UUID in lower case.
func IsUUID(text string) bool { return uuid.MatchString(text) }

// ParseResource reads a VM's resource ID. Every way to write one VM's gives the same result.
func ParseResource(text string) (Resource, error) {
	parts := resourceID.FindStringSubmatch(strings.ToLower(text))
	if parts == nil || !validGroup(parts[2]) {
		return Resource{}, fmt.Errorf("%.300q is not the resource ID of a VM", text)
	}
	r := Resource{Subscription: parts[1], Group: parts[2], ScaleSet: parts[3], Name: parts[4]}
	if strings.Trim(r.Name, "0123456789") != "" {
		// A flexible scale set shows its VMs by name, but they are resources of their own.
		r.ScaleSet = ""
	} else if r.ScaleSet != "" {
		r.Name = strings.TrimLeft(r.Name[:len(r.Name)-1], "0") + r.Name[len(r.Name)-1:]
	}
	return r, nil
}

func validGroup(name string) bool {
	return utf8.RuneCountInString(name) <= maxGroup && !strings.HasSuffix(name, ".") &&
		!strings.ContainsFunc(name, func(r rune) bool {
			return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_-.()", r)
		})
}

// Path returns the resource ID.
func (r Resource) Path() string {
	path := "/subscriptions/" + r.Subscription + "/resourceGroups/" + r.Group + "/providers/Microsoft.Compute"
	if r.ScaleSet != "" {
		path += "/virtualMachineScaleSets/" + r.ScaleSet
	}
	return path + "/virtualMachines/" + r.Name
}

// ID returns SUBSCRIPTION/UUID/GROUP..NAME, or SUBSCRIPTION/UUID/GROUP..SCALE-SET..NUMBER.
func (vm VM) ID() string {
	locator := escape(vm.Group) + separator
	if vm.ScaleSet != "" {
		locator += escape(vm.ScaleSet) + separator
	}
	return vm.Subscription + "/" + vm.UUID + "/" + locator + escape(vm.Name)
}

// ParseID is the inverse of VM.ID, and takes no other spelling.
func ParseID(text string) (VM, error) {
	malformed := fmt.Errorf("%.300q is not the ID of an Azure VM", text)
	segments := strings.Split(text, "/")
	if len(segments) != 3 || !IsUUID(segments[1]) {
		return VM{}, malformed
	}
	locator, err := url.PathUnescape(strings.NewReplacer(separator, "/", ".", "%").Replace(segments[2]))
	if err != nil {
		return VM{}, malformed
	}
	parts := strings.Split(locator, "/")
	r := Resource{Subscription: segments[0], Group: parts[0], Name: parts[len(parts)-1]}
	if len(parts) == 3 {
		r.ScaleSet = parts[1]
	}
	r, err = ParseResource(r.Path())
	if vm := (VM{r, segments[1]}); err == nil && vm.ID() == text {
		return vm, nil
	}
	return VM{}, malformed
}

// escape is percent-encoding with a dot for the sign, which a SPIFFE ID cannot hold.
func escape(name string) string {
	var out strings.Builder
	for _, b := range []byte(name) {
		if 'a' <= b && b <= 'z' || '0' <= b && b <= '9' || b == '-' || b == '_' {
			out.WriteByte(b)
		} else {
			fmt.Fprintf(&out, ".%02x", b)
		}
	}
	return out.String()
}
