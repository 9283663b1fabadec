package identity_test

import (
	"strings"
	"testing"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
)

var domain = spiffeid.RequireTrustDomainFromString("prod.example")

func TestIDsKeepEveryNameThatKubernetesTakes(t *testing.T) {
	for _, name := range []string{"007", "no", "1e3", "db--1", "a.b.example", strings.Repeat("a", 253)} {
		for _, role := range append(identity.Roles(), "backup") {
			want := identity.Node{Name: name, Role: role}
			id, err := want.ID(domain)
			if got, ok := identity.ParseID(id); err != nil || !ok || got != want {
				t.Errorf("%v: got %v, %v", want, got, err)
			}
		}
	}
	for _, name := range []string{"", "Node", "a/b", "..", "-a", "a.", "a\n", "a:b", strings.Repeat("a", 254)} {
		if id, err := (identity.Node{Name: name, Role: identity.KubeletClient}).ID(domain); err == nil {
			t.Errorf("%q became %s", name, id)
		}
	}
}

func TestOnlyOurGrammarIsANodesID(t *testing.T) {
	for _, path := range []string{
		"/spirelet/node/a", "/spirelet/node/a/Admin", "/spirelet/node/a/x.y", "/spirelet/node/a/kubelet-client/x", "/spirelet/node/A/kubelet-client",
		"/ns/x/spirelet/node/a/kubelet-client", "/spirelet/node/a/b/kubelet-client", "/a/kubelet-client",
	} {
		if node, ok := identity.ParseID(spiffeid.RequireFromPath(domain, path)); ok {
			t.Errorf("%s was read as %v", path, node)
		}
	}
}

func TestAHashIsTheSameInEveryUsualSpelling(t *testing.T) {
	plain := strings.Repeat("9f", 32)
	colons := strings.TrimSuffix(strings.Repeat("9F:", 32), ":")
	for _, text := range []string{plain, "sha256:" + plain, "SHA256:" + colons, " " + colons + "\n"} {
		if got, err := identity.ParseDigest(text); err != nil || got.String() != "sha256:"+plain {
			t.Errorf("%q: got %s, %v", text, got, err)
		}
	}
	for _, text := range []string{"", plain[2:], plain + "9f", "sha1:" + plain, "g" + plain[1:]} {
		if _, err := identity.ParseDigest(text); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}
