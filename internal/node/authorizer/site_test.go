package authorizer

import (
	"reflect"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
)

func TestFlagsTranslateAsTheAPIServerReadsThem(t *testing.T) {
	hook := func(version, authorized, unauthorized string) entry {
		return entry{webhookType, "default", &webhook{
			Timeout: "30s", AuthorizedTTL: authorized, UnauthorizedTTL: unauthorized, ReviewVersion: version, FailurePolicy: "NoOpinion", Connection: kubeconfigAt("/w.conf"),
		}}
	}
	for line, want := range map[string]chain{
		"--authorization-mode=Node,RBAC":                                          kubeadmChain(),
		"--authorization-mode RBAC --authorization_mode=ABAC":                     {builtIn("RBAC"), builtIn("ABAC")},
		"--authorization-mode=Webhook --authorization-webhook-config-file=w.conf": {hook("v1beta1", "5m0s", "30s")},
		"--authorization-mode=Webhook --authorization-webhook-config-file=/w.conf --authorization-webhook-version=v1 " +
			"--authorization-webhook-cache-authorized-ttl=0 --authorization-webhook-cache-unauthorized-ttl=1m": {hook("v1", "1ns", "1m0s")},
		"--authorization-mode=":                 nil,
		"--authorization-mode=Node,AlwaysAllow": nil,
		"--authorization-mode=RBAC,RBAC":        nil,
		"--authorization-mode=rbac":             nil,
		"--authorization-mode=Webhook":          nil,
		"--authorization-mode=Webhook --authorization-webhook-config-file=/w.conf --authorization-webhook-cache-authorized-ttl=5": nil,
	} {
		got, err := translate(authorizationFlags(strings.Fields(line)))
		if (err != nil) != (want == nil) || err == nil && !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v and\n%s", line, err, got.encode())
		}
	}
}

func TestAuthorizersOnWhichAnAPIServerWouldNotStartAreRefused(t *testing.T) {
	const good = siteHead + `- {type: Node, name: node}
- {type: Webhook, name: site, webhook: {timeout: 3s, authorizedTTL: 1m, subjectAccessReviewVersion: v1, matchConditionSubjectAccessReviewVersion: v1,
   failurePolicy: Deny, connectionInfo: {type: KubeConfigFile, kubeConfigFile: /mnt/webhook.conf}, matchConditions: [{expression: "true"}]}}`
	m := newMachine(t, ourFlag)
	_, err := Prepare(m.root, Options{Authorizers: []byte(good)})
	m.must(err)
	file := m.read(layout.AuthorizationFile)
	for _, c := range [][3]string{
		{good, "", "empty"},
		{good, siteHead, "no authorizer"},
		{good, "\x00{", "yaml"},
		{"kind: Authorization", "kind: Authentication", "not an AuthorizationConfiguration"},
		{"timeout:", "timeOut:", "timeOut"},
		{"3s", "31s", "timeout"},
		{"1m", "60", "TTL"},
		{"name: node", "name: nodes", "needs the name node"},
		{"name: site", "name: node", "twice"},
		{"name: site", "name: Site", "subdomain"},
		{"type: Node", "type: Nodes", "no type"},
		{"subjectAccessReviewVersion: v1", "subjectAccessReviewVersion: v2", "v1 or v1beta1"},
		{"matchConditionSubjectAccessReviewVersion: v1,", "", "must be v1"},
		{"Deny", "Allow", "failurePolicy"},
		{"KubeConfigFile,", "InClusterConfig,", "connectionInfo"},
		{"/mnt/webhook.conf", "/mnt/lost.conf", "lost.conf"},
		{`"true"`, `" "`, "match condition 1"},
	} {
		_, err := Prepare(m.root, Options{Authorizers: []byte(strings.Replace(good, c[0], c[1], 1))})
		if err == nil || !strings.Contains(err.Error(), c[2]) || m.read(layout.AuthorizationFile) != file || m.read(layout.SiteAuthorizersFile) != good {
			t.Errorf("with %q: got %v, want %q and no change", c[1], err, c[2])
		}
	}
}

func TestABACNeedsTheAPIServersPolicyFile(t *testing.T) {
	for _, options := range []Options{
		{Authorizers: []byte(siteHead + "- {type: RBAC, name: rbac}\n- {type: ABAC, name: abac}\n")},
		{Flags: []string{"--authorization-mode=RBAC,ABAC"}},
	} {
		m := newMachine(t, ourFlag)
		file := m.read(layout.AuthorizationFile)
		_, err := Prepare(m.root, options)
		if err == nil || !strings.Contains(err.Error(), "--"+policyFileFlag) || m.read(layout.AuthorizationFile) != file || m.root.Has(layout.SiteAuthorizersFile) {
			t.Errorf("without the flag: got %v, want a refusal and no change", err)
		}
		m.manifest(ourFlag, "--"+policyFileFlag+"=/mnt/abac.jsonl")
		_, err = Prepare(m.root, options)
		m.must(err)
		m.wantSite("RBAC, ABAC")

		m.remove(layout.PKIDir, layout.ManifestDir)
		if _, err := Prepare(m.root, options); err != nil {
			t.Errorf("with no API server yet: %v", err)
		}
	}
}

func TestANewHostTakesItsAuthorizersFromGivenFlags(t *testing.T) {
	m := newMachine(t, ourFlag)
	m.remove(layout.PKIDir, layout.ManifestDir)
	for _, bad := range []string{"--secure-port=1", "--authorization-mode=Webhook", "--authorization-config=/lost.yaml"} {
		if _, err := Prepare(m.root, Options{Flags: []string{bad}}); err == nil || m.root.Has(layout.AuthorizationFile) {
			t.Errorf("%s was taken", bad)
		}
	}
	_, err := Prepare(m.root, Options{Flags: []string{"--authorization-mode=Webhook,RBAC", "--authorization-webhook-config-file=" + webhookKC}})
	m.must(err)
	_, err = Prepare(m.root, Options{})
	m.must(err)
	m.wantSite("Webhook default, RBAC")
}
