package aws

import (
	"crypto/rand"
	"fmt"
	"html"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const timeLayout = "2006-01-02T15:04:05.000Z"

func invalid(code, message string) *failure { return &failure{http.StatusBadRequest, code, message} }

func (c *Cloud) describeInstances(r *http.Request, body []byte, form url.Values) (string, *failure) {
	if !c.ec2.take() || c.fault == cloudfake.Throttled {
		return "", &failure{http.StatusServiceUnavailable, "RequestLimitExceeded", "Request limit exceeded."}
	}
	if c.fault == cloudfake.Failing {
		return "", &failure{http.StatusInternalServerError, "InternalError", "An internal error has occurred"}
	}
	who, failed := c.authenticate(r, body, "ec2")
	if failed != nil {
		return "", &failure{http.StatusUnauthorized, "AuthFailure", "AWS was not able to validate the provided access credentials"}
	}
	if form.Get("Action") != "DescribeInstances" || form.Get("Version") != "2016-11-15" {
		return "", invalid("InvalidAction", "The action is not valid for this web service.")
	}
	if who.role == "aws:ec2-instance" {
		return "", &failure{http.StatusForbidden, "UnauthorizedOperation", "You are not authorized to perform this operation."}
	}
	ids, failed := c.match(form, who.account)
	if failed != nil {
		return "", failed
	}
	ids, next, failed := c.page(ids, form)
	if failed != nil {
		return "", failed
	}
	var reply strings.Builder
	fmt.Fprintf(&reply, `<?xml version="1.0" encoding="UTF-8"?>
<DescribeInstancesResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/"><requestId>%s</requestId><reservationSet>`, rand.Text())
	for _, id := range ids {
		fmt.Fprintf(&reply, `<item><reservationId>r-%s</reservationId><ownerId>%s</ownerId><groupSet/><instancesSet><item>`, id[2:], account)
		c.machines[id].write(&reply)
		reply.WriteString(`</item></instancesSet></item>`)
	}
	reply.WriteString(`</reservationSet>`)
	if next != "" {
		fmt.Fprintf(&reply, `<nextToken>%s</nextToken>`, next)
	}
	return reply.String() + `</DescribeInstancesResponse>`, nil
}

func list(form url.Values, name string) []string {
	var values []string
	for i := 1; form.Has(name + "." + strconv.Itoa(i)); i++ {
		values = append(values, form.Get(name+"."+strconv.Itoa(i)))
	}
	return values
}

// match returns the sorted IDs that a caller asks for and may see.
func (c *Cloud) match(form url.Values, caller string) ([]string, *failure) {
	hidden := func(id string) bool {
		return caller != account || c.machines[id] == nil || c.machines[id].state == cloud.Unlisted
	}
	ids := list(form, "InstanceId")
	switch {
	case len(ids) > 0 && form.Has("MaxResults"):
		return nil, invalid("InvalidParameterCombination", "The parameter instancesSet cannot be used with the parameter maxResults")
	case slices.ContainsFunc(ids, hidden):
		return nil, invalid("InvalidInstanceID.NotFound", "The instance ID does not exist")
	case form.Has("Filter.1.Name"):
		if form.Get("Filter.1.Name") != "instance-id" || form.Has("Filter.2.Name") || len(ids) > 0 {
			return nil, invalid("InvalidParameterValue", "This fake knows only a lone instance-id filter")
		}
		if ids = list(form, "Filter.1.Value"); len(ids) > 200 {
			return nil, invalid("FilterLimitExceeded", "The maximum number of filter values specified on a single call is 200")
		}
	case len(ids) == 0:
		ids = slices.Collect(maps.Keys(c.machines))
	}
	slices.Sort(ids)
	return slices.DeleteFunc(slices.Compact(ids), hidden), nil
}

// page cuts one page from ids. A token is "at-" and the next ID; under the
// Paged fault, an empty page comes before each of those.
func (c *Cloud) page(ids []string, form url.Values) (page []string, next string, _ *failure) {
	size := len(ids)
	if form.Has("MaxResults") {
		var err error
		if size, err = strconv.Atoi(form.Get("MaxResults")); err != nil || size < 5 || size > 1000 {
			return nil, "", invalid("InvalidParameterValue", "maxResults must be between 5 and 1000")
		}
	}
	kind, from, _ := strings.Cut(form.Get("NextToken"), "-")
	if form.Has("NextToken") && kind != "at" && kind != "before" {
		return nil, "", invalid("InvalidPaginationToken", "The pagination token is not valid")
	}
	start, _ := slices.BinarySearch(ids, from)
	ids = ids[start:]
	prefix := "at-"
	if c.fault == cloudfake.Paged {
		if kind != "at" {
			return nil, "at-" + from, nil
		}
		size, prefix = 1, "before-"
	}
	if len(ids) <= size {
		return ids, "", nil
	}
	return ids[:size], prefix + ids[size], nil
}

var stateXML = map[cloud.State]string{
	cloud.Running: `<code>16</code><name>running</name>`,
	cloud.Stopped: `<code>80</code><name>stopped</name>`,
	cloud.Gone:    `<code>48</code><name>terminated</name>`,
}

func (m *machine) write(w *strings.Builder) {
	// Anyone who may tag an instance can write a key that lacks the "aws:".
	tag := "aws:autoscaling:groupName"
	if m.outsider {
		tag = "autoscaling:groupName"
	}
	fmt.Fprintf(w, `<instanceId>%s</instanceId><instanceState>%s</instanceState><launchTime>%s</launchTime>`+
		`<placement><availabilityZone>%s</availabilityZone></placement><tagSet><item><key>%s</key><value>%s</value></item></tagSet>`,
		m.id, stateXML[m.state], m.launched.Format(timeLayout), zone, tag, group)
	if m.state == cloud.Gone {
		w.WriteString(`<privateDnsName/><networkInterfaceSet/>`)
		return
	}
	fmt.Fprintf(w, `<privateDnsName>%s</privateDnsName>`, html.EscapeString(m.dnsName))
	if !m.outsider {
		fmt.Fprintf(w, `<iamInstanceProfile><arn>arn:aws:iam::%s:instance-profile/cluster/%s</arn></iamInstanceProfile>`, account, profile)
	}
	// The order of interfaces is not promised, so the one that a CNI added for pods comes first.
	const attachment = `<status>in-use</status><attachment><deviceIndex>%d</deviceIndex><networkCardIndex>0</networkCardIndex>` +
		`<status>attached</status><attachTime>%s</attachTime></attachment>`
	fmt.Fprintf(w, `<networkInterfaceSet><item>`+attachment+`<privateIpAddress>100.64.0.9</privateIpAddress></item><item>`+attachment,
		1, m.launched.Format(timeLayout), 0, m.created.Format(timeLayout))
	families := m.families()
	if len(families[0]) > 0 {
		fmt.Fprintf(w, `<privateIpAddress>%s</privateIpAddress>`, families[0][0])
	}
	w.WriteString(`<privateIpAddressesSet>`)
	for i, address := range families[0] {
		fmt.Fprintf(w, `<item><privateIpAddress>%s</privateIpAddress><primary>%t</primary></item>`, address, i == 0)
	}
	w.WriteString(`</privateIpAddressesSet><ipv6AddressesSet>`)
	for i, address := range slices.Backward(families[1]) {
		fmt.Fprintf(w, `<item><ipv6Address>%s</ipv6Address><isPrimaryIpv6>%t</isPrimaryIpv6></item>`, address, i == 0)
	}
	w.WriteString(`</ipv6AddressesSet></item></networkInterfaceSet>`)
}
