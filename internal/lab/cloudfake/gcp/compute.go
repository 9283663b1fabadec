package gcp

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const maxResults = 500

// Compute Engine writes its times in that of California.
var pacific = time.FixedZone("", -8*60*60)

func timestamp(t time.Time) string { return t.In(pacific).Format("2006-01-02T15:04:05.000-07:00") }

func (m *machine) listed() bool {
	return m != nil && (m.state == cloud.Running || m.state == cloud.Stopped)
}

func (m *machine) url() string {
	return "https://www.googleapis.com/compute/v1/projects/" + project + "/zones/" + m.zone + "/instances/" + m.name
}

func (m *machine) resource() object {
	status := "RUNNING"
	if m.state == cloud.Stopped {
		status = "TERMINATED"
	}
	first := object{
		"name":          "nic0",
		"accessConfigs": []object{{"type": "ONE_TO_ONE_NAT", "natIP": "203.0.113.7"}},
		"aliasIpRanges": []object{{"ipCidrRange": "10.244.0.0/24"}},
	}
	for _, address := range m.addresses {
		if address.Is4() {
			first["networkIP"] = address.String()
		} else {
			first["ipv6Address"] = address.String()
		}
	}
	return object{
		"kind": "compute#instance", "id": m.number, "name": m.name, "status": status, "selfLink": m.url(),
		"creationTimestamp": timestamp(m.created),
		// The boot disk comes last, to catch a reader that takes the first.
		"disks":             []object{{"boot": false, "source": m.diskURL() + "-data"}, {"boot": true, "source": m.diskURL()}},
		"networkInterfaces": []object{first, {"name": "nic1", "networkIP": "198.51.100.7"}},
		"serviceAccounts":   []object{{"email": m.account}},
		// An outsider has this too: whoever makes a VM can write it.
		"metadata": object{"items": []object{{
			"key": "created-by", "value": fmt.Sprintf("projects/%d/regions/%s/instanceGroupManagers/%s", projectNumber, region, groupName),
		}}},
	}
}

func (c *Cloud) getInstance(r *http.Request) (object, *failure) {
	zone, instance := r.PathValue("zone"), r.PathValue("instance")
	m := cmp.Or(c.machines[machineID(zone, instance)], c.byName[zone+"/"+instance])
	if !m.listed() {
		return nil, notFound(r)
	}
	return m.resource(), nil
}

var idTerm = regexp.MustCompile(`^\(id = ([0-9]+)\)$`)

// listInstances knows only filters of the form (id = 1) OR (id = 2).
func (c *Cloud) listInstances(r *http.Request) (object, *failure) {
	zone, filter := r.PathValue("zone"), r.FormValue("filter")
	candidates := c.machines
	if filter != "" {
		candidates = map[cloud.ID]*machine{}
		for term := range strings.SplitSeq(filter, " OR ") {
			match := idTerm.FindStringSubmatch(term)
			if match == nil {
				return nil, invalid("filter", filter)
			}
			candidates[machineID(zone, match[1])] = c.machines[machineID(zone, match[1])]
		}
	}
	found := slices.DeleteFunc(slices.Collect(maps.Values(candidates)), func(m *machine) bool { return !m.listed() || m.zone != zone })
	slices.SortFunc(found, func(a, b *machine) int { return strings.Compare(a.name+" "+a.number, b.name+" "+b.number) })
	return c.page(r, "items", found, (*machine).resource)
}

func (c *Cloud) listMembers(r *http.Request) (object, *failure) {
	if r.PathValue("region") != region || r.PathValue("group") != groupName {
		return nil, notFound(r)
	}
	members := slices.DeleteFunc(slices.Clone(c.members), func(m *machine) bool { return m.state == cloud.Gone })
	return c.page(r, "managedInstances", members, func(m *machine) object {
		action := "NONE"
		if m.state == cloud.Unlisted {
			action = "CREATING"
		}
		return object{"id": m.number, "name": m.name, "instance": m.url(), "currentAction": action}
	})
}

// page returns the page that r asks for. As in the real API, an empty list is left out.
func (c *Cloud) page(r *http.Request, field string, all []*machine, format func(*machine) object) (object, *failure) {
	size, err := strconv.Atoi(cmp.Or(r.FormValue("maxResults"), "0"))
	if err != nil || size < 0 || size > maxResults {
		return nil, invalid("maxResults", r.FormValue("maxResults"))
	}
	size = cmp.Or(size, maxResults)
	token, start := r.FormValue("pageToken"), 0
	if token != "" {
		if _, err := fmt.Sscanf(token, "page+/%d=", &start); err != nil || start < 0 {
			return nil, invalid("pageToken", token)
		}
	}
	if c.fault == cloudfake.Paged {
		size = min(len(token), 1) // the first page is empty
	}
	body, end := object{}, min(start+size, len(all))
	var items []object
	for _, m := range all[min(start, end):end] {
		items = append(items, format(m))
	}
	if items != nil {
		body[field] = items
	}
	if end < len(all) {
		body["nextPageToken"] = fmt.Sprintf("page+/%d=", end)
	}
	return body, nil
}
