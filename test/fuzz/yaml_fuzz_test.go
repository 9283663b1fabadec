package fuzz

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/server/kubeadmconfig"
	"github.com/spirelet/spirelet/internal/server/policy"
)

// FuzzSettings reads the input as the policy and as a node's configuration.
// An edit of a valid file changes what it was asked to and nothing else, or
// fails and leaves the file alone.
func FuzzSettings(f *testing.F) {
	f.Add(readFile(f, "../../deploy/examples/policy.yaml"))
	f.Add(readFile(f, "../../deploy/examples/config.yaml"))
	ek := strings.Repeat("ab", 32)
	f.Add([]byte("\ufeffversion: 1\r\ncluster: {apiServer: 'https://cp:6443'}\r\nbootProfiles: {p: {pcrs: [{7: " + ek + "}]}}\r\nnodes:\r\n# one\r\n- &n {name: 007, ek: " + ek + ", addresses: [10.0.0.0/24, 'fd00::1'], bootProfile: p}\r\n"))
	f.Add([]byte("version: 1\ncluster:\n  apiServer: https://cp\npools:\n- {name: a, cloud: aws, account: '123456789012', region: eu-west-1, memberOf: autoscaling-group/a, namePattern: 'i-*', maxAge: 2h}\nclouds: {aws: {apiEndpoint: 'https://ec2.invalid'}}\n"))
	f.Add([]byte("version: 1\ncluster: {apiServer: 'https://cp'}\nidentities:\n- {name: backup, user: backup, groups: [readers], selectors: ['unix:uid:7']}\nnodes:\n- {name: n, ek: " + ek + ", addresses: 10.0.0.1, identities: [backup]}\n"))
	f.Add([]byte("---\nversion: 1\nserver: &s a:1\nlisten: *s\ntpm: {}\nlog:\n  level: debug\n\n# end\n"))
	path := filepath.Join(f.TempDir(), "file.yaml")
	f.Setenv(config.TPMEnv, "")
	f.Setenv(config.MetadataEnv, "")
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := yamlfile.Parse(path, data); err != nil {
			wantPlace(t, err, data)
			return
		}
		checkPolicy(t, path, data)
		checkConfig(t, path, data)
	})
}

func wantPlace(t *testing.T, err error, data []byte) {
	t.Helper()
	if placed, ok := errors.AsType[*yamlfile.Error](err); !ok || placed.Line < 0 || placed.Line > len(data)+1 {
		t.Fatalf("the error names no place in the file: %v", err)
	}
}

func checkPolicy(t *testing.T, path string, data []byte) {
	before, err := policy.Parse(path, data)
	if err != nil {
		wantPlace(t, err, data)
		return
	}
	must(t, policy.CheckNodes(before.Nodes))
	for _, node := range before.Nodes {
		must(t, identity.CheckName(node.Name))
		if found, _ := before.NodeByEK(node.EK); found.Name != node.Name {
			t.Fatalf("the EK of %s belongs to %q", node.Name, found.Name)
		}
	}

	addresses, err := policy.ParseAddresses("192.0.2.77")
	must(t, err)
	added := policy.Node{Name: "1e3", EK: identity.Digest{77}, Addresses: addresses}
	if _, taken := before.NodeByName(added.Name); taken {
		return
	}
	must(t, os.WriteFile(path, data, 0o600))
	after, err := policy.Edit(path, func(e *policy.Editor) error { return e.Add(added) })
	if err != nil {
		wantUnchanged(t, path, data)
		return
	}
	if !slices.EqualFunc(after.Nodes, append(before.Nodes, added), policy.Node.Equal) || !reflect.DeepEqual(after.Cluster, before.Cluster) ||
		after.Lifetimes != before.Lifetimes || !reflect.DeepEqual(after.Clouds, before.Clouds) ||
		len(after.Pools) != len(before.Pools) || len(after.BootProfiles) != len(before.BootProfiles) {
		t.Fatalf("enrolling a node made this of the policy:\n%s", readFile(t, path))
	}
}

func checkConfig(t *testing.T, path string, data []byte) {
	must(t, os.WriteFile(path, data, 0o600))
	want, err := config.LoadPartial(path)
	if err != nil {
		wantPlace(t, err, data)
		return
	}
	want.TrustDomain, want.Server, want.CAHashes, want.TPM.Device = spiffeid.RequireTrustDomainFromString("no"), "spire:8081", []identity.Digest{{1}}, "/dev/other"
	if config.Save(path, config.Membership{TrustDomain: want.TrustDomain, Server: want.Server, CAHashes: want.CAHashes, TPMDevice: want.TPM.Device}) != nil {
		wantUnchanged(t, path, data)
		return
	}
	if got, err := config.Load(path); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v and %v, want %+v, from:\n%s", got, err, want, readFile(t, path))
	}
}

func wantUnchanged(t *testing.T, path string, data []byte) {
	t.Helper()
	if now := readFile(t, path); !slices.Equal(now, data) {
		t.Fatalf("a failed edit left:\n%s", now)
	}
}

// FuzzKubeadm reads the input as kubeadm's configuration for init and for join.
// What spirelet writes for kubeadm can be read again, and needs no second edit.
func FuzzKubeadm(f *testing.F) {
	samples, err := filepath.Glob("../../internal/server/kubeadmconfig/testdata/*.yaml")
	must(f, err)
	for _, sample := range samples {
		f.Add(readFile(f, sample))
	}
	const join = "apiVersion: kubeadm.k8s.io/v1beta%d\nkind: JoinConfiguration\ndiscovery:\n  bootstrapToken: {token: a.b}\nnodeRegistration:\n  taints: []\n  ignorePreflightErrors: [Swap]\n  kubeletExtraArgs:\n%s"
	f.Add(fmt.Appendf(nil, join, 3, "    node-labels: a=b,c.d/e=\n    v: &v '2' # loud\n    max-pods: *v\n"))
	f.Add(fmt.Appendf(nil, join, 4, "  - {name: node-ip, value: 10.0.0.1}\n\n  - name: v\n    value: \"2\"\n---\nkind: Other\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, options := range []kubeadmconfig.Options{{VerifyKubelets: true, KubeProxy: true}, {KubeProxy: true, Undo: true}} {
			if once, err := editKubeadm(data, options); err == nil {
				if twice, err := editKubeadm(once, options); err != nil || !slices.Equal(once, twice) {
					t.Fatalf("with %+v, the first edit gave:\n%s\nand the second %v:\n%s", options, once, err, twice)
				}
			}
		}
		checkJoin(t, data)
	})
}

func editKubeadm(data []byte, options kubeadmconfig.Options) ([]byte, error) {
	c, err := kubeadmconfig.Parse("kubeadm.yaml", data)
	if err != nil {
		return nil, err
	}
	data, _, err = c.Edit(options)
	return data, err
}

func checkJoin(t *testing.T, data []byte) {
	taint := joinconfig.Taint{Label: joinconfig.Label{Key: "k"}, Effect: "NoSchedule"}
	before, err := joinconfig.Parse("join.yaml", data, joinconfig.Flags{Patches: "/patches", Taints: []joinconfig.Taint{taint}})
	if err != nil {
		return
	}
	rendered, err := before.Render("007", "10.0.0.7")
	if err != nil {
		return
	}
	after, err := joinconfig.Parse("join.yaml", rendered, joinconfig.Flags{})
	if err != nil || after.NodeIP != "10.0.0.7" || !slices.Equal(after.Labels, before.Labels) || after.CheckName("007") != nil || after.CheckName("other") == nil {
		t.Fatalf("got %v from:\n%s", err, rendered)
	}
}
