package gcp

import (
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// disk is a boot disk. It has its machine's name.
type disk struct {
	created      time.Time
	fromSnapshot bool
}

// Recreation says what changes when a machine is recreated under its numeric ID. Google does not document that.
type Recreation struct {
	NewCreationTime bool
	// KeepsDisk is for a stateful group, and FromSnapshot for a disk that is restored.
	KeepsDisk, FromSnapshot bool
}

// Recreate makes a machine anew, with the same name and numeric ID.
func (c *Cloud) Recreate(id cloud.ID, how Recreation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m, now := c.machines[id], time.Now().Truncate(time.Millisecond).UTC()
	if how.NewCreationTime {
		m.created = now
	}
	if !how.KeepsDisk {
		m.disk = disk{now, how.FromSnapshot}
	}
}

// ForbidDisks takes compute.disks.list from the server.
func (c *Cloud) ForbidDisks() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.disksForbidden = true
}

func (m *machine) diskURL() string { return strings.Replace(m.url(), "/instances/", "/disks/", 1) }

var nameTerm = regexp.MustCompile(`^\(name = "([a-z0-9-]+)"\)$`)

// listDisks knows only filters of the form (name = "a") OR (name = "b").
func (c *Cloud) listDisks(r *http.Request) (object, *failure) {
	if c.disksForbidden {
		return nil, &failure{http.StatusForbidden, "forbidden", "Required 'compute.disks.list' permission for 'projects/" + project + "'"}
	}
	var owners []*machine
	for term := range strings.SplitSeq(r.FormValue("filter"), " OR ") {
		match := nameTerm.FindStringSubmatch(term)
		if match == nil {
			return nil, invalid("filter", r.FormValue("filter"))
		}
		if m := c.byName[r.PathValue("zone")+"/"+match[1]]; m != nil {
			owners = append(owners, m)
		}
	}
	return c.page(r, "items", owners, func(m *machine) object {
		source := "sourceImageId"
		if m.disk.fromSnapshot {
			source = "sourceSnapshotId"
		}
		return object{"kind": "compute#disk", "name": m.name, "creationTimestamp": timestamp(m.disk.created), source: "4519233120947731006"}
	})
}
