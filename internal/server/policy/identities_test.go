package policy

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

func withIdentity(settings string) string {
	return head + "identities:\n  - {name: a, " + settings + "}\n"
}

func TestWhatHasRightsOfItsOwnNeedsTheSetting(t *testing.T) {
	for _, settings := range []string{
		"user: u, groups: [dev, system:masters]",
		"user: system:kube-scheduler",
		"user: system:serviceaccount:kube-system:default",
		"user: u, groups: [kubeadm:cluster-admins]",
		"user: kube-apiserver-kubelet-client",
		"user: kubernetes-admin",
		`user: "system:backup:{node}"`,
		"user: u, etcdClient: true",
	} {
		if _, err := Parse("policy.yaml", []byte(withIdentity(settings))); err == nil || !strings.Contains(err.Error(), "policy.yaml:5: ") || !strings.Contains(err.Error(), "privileged: true") {
			t.Errorf("%s: got %v", settings, err)
		}
		mustParse(t, withIdentity(settings+", privileged: true"))
	}
}

func TestAnIdentityThatCannotBeIsRefusedEvenIfPrivileged(t *testing.T) {
	for settings, want := range map[string]string{
		"user: system:node:n2":                                 "only attestation gives",
		`user: "system:node:{node}"`:                           "only attestation gives",
		"user: u, groups: [system:nodes]":                      "only attestation gives",
		"user: u, groups: [spirelet:node:n2]":                  "only attestation gives",
		`user: "{node}"`:                                       "after a prefix of your own",
		`user: "kube-{node}"`:                                  "after a prefix of your own",
		`user: "system:{node}"`:                                "after a prefix of your own",
		`user: "{node}:masters"`:                               "after a prefix of your own",
		`user: u, groups: ["g:{node}"]`:                        "is not a user or group",
		`user: "a\nb"`:                                         "is not a user or group",
		`user: "` + strings.Repeat("u", 200) + `:{node}"`:      "is not a user or group",
		"user: u, groups: [a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q]": "at most 16 groups",
		"groups: [g]":                                          `"user" is missing`,
		"user: u, ttl: 8d":                                     "a lifetime must be between",
		"user: u, selectors: []":                               "would match every process",
		"user: u, selectors: ":                                 "would match every process",
		"user: u, selectors: [unix:uid:0, unix:group:root]":    "spirelet's daemon among them",
		"user: u, selectors: [unix:uid:00]":                    "is not a selector",
		"user: u, selectors: [k8s:ns:default]":                 "is not a selector",
		"user: u, selectors: [systemd:id:spirelet.service]":    "that is spirelet's daemon",
	} {
		if _, err := Parse("policy.yaml", []byte(withIdentity("privileged: true, "+settings))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", settings, err, want)
		}
	}
}

const workers = "pools:\n  - {name: p, cloud: gcp, project: prod, region: us-east1, memberOf: instance-group/w, namePattern: \"w-*\", identities: [%s]}\n"

func granting(name, identities string) string {
	return strings.Replace(row(name, name, "10.0.0.0/24"), "}", ", identities: ["+identities+"]}", 1)
}

func TestMistakesInNamingIdentitiesHaveALine(t *testing.T) {
	one, many := withIdentity("user: u"), head+"identities:\n"
	var names []string
	for n := range maxIdentities {
		names = append(names, fmt.Sprint("i", n))
		many += fmt.Sprintf("  - {name: i%d, user: u}\n", n)
	}
	for text, want := range map[string]string{
		one + "  - {name: a, user: v}\n":                                  ":6: identities: two identities have the name a (lines 5 and 6)",
		one + "  - {name: kube-proxy, user: v}\n":                         ":6: name: kube-proxy is built in",
		one + "nodes:\n" + granting("n1", "b"):                            ":7: node n1 has the identity b, which is not in",
		one + "nodes:\n" + granting("n1", "a, a"):                         ":7: node n1 has the identity a twice",
		one + fmt.Sprintf(workers, "b"):                                   ":7: pool p has the identity b, which is not in",
		many + "nodes:\n" + granting("n1", strings.Join(names[:17], ",")): "has 17 identities, and may have 16",
		many + "  - {name: a, user: u}\n":                                 "at most 256 identities",
		head + "nodes:\n" + row(identity.EtcdClientName, "a", "10.0.0.1"): "is spirelet's own",
	} {
		if _, err := Parse("policy.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestAnIdentityIsGrantedOnlyToTheNamesThatHaveIt(t *testing.T) {
	p := mustParse(t, head+"  reservedNames: [w-reserved]\n"+
		"identities:\n  - {name: a, user: \"backup:{node}\", groups: [z, y, z]}\n  - {name: b, user: b, ttl: 1h}\n"+
		"nodes:\n"+granting("n1", "b")+granting("w-metal", "")+fmt.Sprintf(strings.Replace(workers, "w-*", "[we]*", 1), "a"))
	for name, want := range map[string][]identity.Role{
		"n1": {"b"}, "w-1": {"a"}, "w-metal": nil, "w-reserved": nil, "n2": nil, identity.EtcdClientName: nil,
	} {
		for _, role := range []identity.Role{"a", "b", "c", identity.KubeletClient} {
			if _, got := p.Granted(identity.Node{Name: name, Role: role}); got != slices.Contains(want, role) {
				t.Errorf("%s is granted %s: %v", name, role, got)
			}
		}
	}
	if a, _ := p.Granted(identity.Node{Name: "w-1", Role: "a"}); a.User != "backup:w-1" || !slices.Equal(a.Groups, []string{"y", "z"}) || a.Lifetime != p.Lifetimes.Client {
		t.Errorf("got %+v", a)
	}
	if got := p.ShortestLifetimes().Client; got != time.Hour {
		t.Errorf("the shortest lifetime is %v", got)
	}
}
