package inventory

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const (
	instanceColumn column = "instance"
	hostKeyColumn  column = "host key"
	kindColumn     column = "kind"
)

var approvalTable = format{
	item:   "instance",
	needed: []column{instanceColumn, hostKeyColumn},
	names:  "instance and host key",
	sample: "instance,host key",
	titles: map[column]*regexp.Regexp{
		instanceColumn: regexp.MustCompile(`^(instance|vm)(id)?$`),
		hostKeyColumn:  regexp.MustCompile(`^hostkey(sha256)?(hash|digest|fingerprint)?(sha256)?$`),
		kindColumn:     regexp.MustCompile(`^(kind|cloud)$`),
	},
}

// Approval names a cloud instance and its host key.
type Approval struct {
	// Instance is unparsed: its format depends on the cloud.
	Kind, Instance string
	HostKey        identity.Digest
	// Place is FILE:LINE, or empty if it is from no file.
	Place string
}

// ParseApproval reads KIND/ID and the hash of a host key.
func ParseApproval(instance, hostKey string) (a Approval, err error) {
	machine := identity.ParseMachine(instance)
	if a.Kind, a.Instance = strings.ToLower(machine.Kind), machine.ID; a.Instance == "" || !slices.Contains(cloud.Kinds(), a.Kind) {
		return a, fmt.Errorf("%.300q is not KIND/ID, where KIND is one of: %s", instance, strings.Join(cloud.Kinds(), ", "))
	}
	if a.HostKey, err = identity.ParseDigest(hostKey); err != nil {
		return a, fmt.Errorf("%s: %w", hostKeyColumn, err)
	}
	return a, nil
}

// LoadApprovals is Load for a list of instances.
func LoadApprovals(path string) (approvals []Approval, ignored []string, err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	return readRows(path, f, approvalTable, func(h header, cells []string, line int) (Approval, error) {
		row := map[column]string{}
		for i, cell := range cells {
			row[h[i]] = cell
		}
		instance := row[instanceColumn]
		if instance == "" {
			return Approval{}, errors.New("the instance is missing")
		}
		// The kind may be in a column of its own.
		if kind := strings.ToLower(row[kindColumn]); kind != "" && !strings.HasPrefix(strings.ToLower(instance), kind+"/") {
			instance = kind + "/" + instance
		}
		a, err := ParseApproval(instance, row[hostKeyColumn])
		a.Place = fmt.Sprintf("%s:%d", path, line)
		return a, err
	})
}
