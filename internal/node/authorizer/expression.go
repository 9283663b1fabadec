package authorizer

import (
	"fmt"
	"strings"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

// The expression runs for every request, and an error in it would deny the request. So it uses only
// operations that cannot fail: each substring follows a test of the prefix, and serials are compared as text.
// A caller that is no node costs three comparisons, and a healthy node one pass over its groups, of which one
// at most is a machine's. Kubernetes turns `x in [literals]` into a hash set, so a long list costs no more than a short one.
const expressionText = `!(request.user.startsWith(KUBELET) || OURS)
? request.user == PROBE_USER && request.groups.exists(g, g == THIS_FILE ||
    g.startsWith(PROBE) && (size(g) < size(SERIAL) || size(g) == size(SERIAL) && g <= SERIAL))
: request.groups.exists(g, g.startsWith(MACHINE) && !(g.substring(MACHINE_LENGTH) in ENROLMENTS))
? false
: request.groups.exists(g, g.startsWith(MACHINE)) ||
  !OURS && (!("system:nodes" in request.groups) || KUBEADM_DENIED) ||
  (OURS ? request.groups.map(g, g.startsWith(NODE), g.substring(NODE_LENGTH)) : [NAME]).exists(n, n in NAMES)
`

// filePrefix precedes a hash in the probe group by which a daemon asks whether one particular file is in force.
const filePrefix = "spirelet:authorization-file:"

// expression selects the denied callers, and the probes of this serial and this file's group.
func expression(rules denylist.Rules, serial uint64, fileGroup string) string {
	name := fmt.Sprintf("request.user.substring(%d)", len(identity.NodeUserPrefix))
	kubeadmDenied := name + " in " + literals(rules.Adopted)
	if rules.Enforce {
		kubeadmDenied = "!(" + name + " in " + literals(rules.Excepted) + ")"
	}
	// A Replacer makes one pass, so no word of the template is looked for in a name. The longer word goes first.
	return strings.NewReplacer(
		"OURS", "("+denylist.Literal(identity.NodesGroup)+" in request.groups)",
		"KUBELET", denylist.Literal(identity.NodeUserPrefix),
		"PROBE_USER", denylist.Literal(denylist.ProbeUser),
		"PROBE", denylist.Literal(denylist.ProbePrefix),
		"SERIAL", denylist.Literal(denylist.ProbeGroup(serial)),
		"THIS_FILE", denylist.Literal(fileGroup),
		"MACHINE_LENGTH", fmt.Sprint(len(identity.MachineGroupPrefix)),
		"MACHINE", denylist.Literal(identity.MachineGroupPrefix),
		"ENROLMENTS", literals(rules.Enrolments),
		"KUBEADM_DENIED", kubeadmDenied,
		"NODE_LENGTH", fmt.Sprint(len(identity.NodeGroup(""))),
		"NODE", denylist.Literal(identity.NodeGroup("")),
		"NAMES", literals(rules.Names),
		"NAME", name,
	).Replace(expressionText)
}

func literals(texts []string) string {
	quoted := make([]string, len(texts))
	for i, text := range texts {
		quoted[i] = denylist.Literal(text)
	}
	return "[" + strings.Join(quoted, ",") + "]"
}
