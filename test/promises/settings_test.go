package promises

import (
	"bytes"
	"log/slog"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestVersion1OfTheConfigurationOpensWhole(t *testing.T) {
	t.Setenv(config.TPMEnv, "")
	t.Setenv(config.MetadataEnv, "")
	got, err := config.Load("testdata/v1/node/etc/spirelet/config.yaml")
	must(t, err)

	want := config.Default()
	want.TrustDomain, want.Server = spiffeid.RequireTrustDomainFromString("test.example"), "spire.example:8081"
	want.CAHashes = []identity.Digest{identity.Digest(bytes.Repeat([]byte{0x11}, 32))}
	want.Evidence, want.Metadata.Endpoint, want.CredentialMode = "tpm", "http://metadata.example", config.ModeFile
	want.TPM = config.TPM{
		Device: "/dev/tpmrm1", EndorsementPasswordFile: "/etc/spirelet/password", EventLogFile: "/etc/spirelet/event-log",
		EKType: "ecc-p384", EKCertificateFile: "/etc/spirelet/ek.pem",
	}
	want.Kubelet.Restart, want.APIServer.Restart, want.RestartSpread = false, false, 24*time.Hour
	want.Listen, want.Log = "", config.Log{Level: slog.LevelDebug, Format: config.LogJSON}
	spire, cluster := []string{"spire"}, []string{"cluster"}
	want.Outputs = []config.Output{{
		Name: "backup", Folder: "/etc/backup", Owner: "backup", Group: "34", Mode: 0o640,
		Items:  []config.Item{{Name: "client.pem", Content: config.PEM, Identity: "backup"}},
		Reload: &config.Reload{Unit: "backup.service", Signal: syscall.SIGHUP, Timeout: time.Minute, Spread: 2 * time.Minute},
	}, {
		Name: "web", Folder: "/etc/web/tls", Linked: true, Mode: 0o600,
		Items: []config.Item{
			{Name: "web.crt", Content: config.Certificate, Identity: "kubelet-serving"},
			{Name: "web.key", Content: config.Key, Identity: "kubelet-serving"},
			{Name: "roots.crt", Content: config.CAFile, CA: []string{"spire", "cluster", "/etc/ssl/site.crt"}},
		},
		Reload: &config.Reload{Process: "nginx", Signal: syscall.SIGUSR1, Timeout: 30 * time.Second},
	}, {
		Name: "roots", Folder: "/etc/app", Mode: 0o644,
		Items:  []config.Item{{Name: "roots.crt", Content: config.CAFile, CA: spire}},
		Reload: &config.Reload{Command: []string{"/usr/bin/app", "reload"}, Timeout: 30 * time.Second, OnlyCA: true},
	}, {
		Name: "tool", Folder: "/etc/tool", Mode: 0o600,
		Items: []config.Item{
			{Name: "kubeconfig.pem", Content: config.PEM, Identity: "tool"},
			{Name: "kubeconfig", Content: config.Kubeconfig, Identity: "tool", CA: cluster, Server: "https://127.0.0.1:6443", CredentialMode: config.ModeExec, Command: "/opt/spirelet"},
		},
	}, {
		Name: "ingress", Secret: &config.Secret{Namespace: "web", Name: "tls", Writer: "publisher"}, Mode: 0o600,
		Items: []config.Item{
			{Name: "tls.crt", Content: config.Certificate, Identity: "ingress"},
			{Name: "tls.key", Content: config.Key, Identity: "ingress"},
			{Name: "ca.crt", Content: config.CAFile, CA: spire},
		},
	}, {
		Name: "remote", Secret: &config.Secret{Namespace: "hub", Name: "spoke", Cluster: "/etc/hub.conf"}, Mode: 0o600,
		Items: []config.Item{
			{Name: "a.pem", Content: config.PEM, Identity: "backup"},
			{Name: "a.crt", Content: config.Certificate, Identity: "backup"},
			{Name: "a.key", Content: config.Key, Identity: "backup"},
			{Name: "a.ca", Content: config.CAFile, CA: cluster},
			{Name: "a.conf", Content: config.Kubeconfig, Identity: "backup", CA: cluster, Server: "https://cp.example", CredentialMode: config.ModeEmbedded},
			{Name: "motd", Content: config.Copy, Source: "/etc/motd"},
		},
	}}
	same(t, got, want)
}

func TestVersion1OfThePolicyOpensWhole(t *testing.T) {
	p, err := policy.Load("testdata/v1/server/etc/spirelet/policy.yaml")
	must(t, err)

	same(t, p.Cluster, policy.Cluster{APIServer: "https://cp.example:6443", CAFile: "/etc/spirelet/cluster-ca.crt", ReservedNames: []string{"legacy-1"}})
	same(t, p.Lifetimes, policy.Lifetimes{Client: 48 * time.Hour, Serving: 36 * time.Hour})
	same(t, *p.BootProfiles["rack"], policy.BootProfile{
		Name: "rack", Sets: []policy.PCRSet{{7: policy.PCRValue(bytes.Repeat([]byte{0x77}, 32))}}, RequireSecureBoot: true, ReportOnly: true,
	})
	same(t, p.EKCertificates, policy.EKCertificates{TrustedCAs: "/etc/spirelet/tpm-cas", ReportOnly: true, Except: []string{"rack1-07"}})
	for role, want := range map[identity.Role]string{
		"backup": "backup:rack1-07 [backups] 12h0m0s [] false false",
		"etcd":   "etcd [] 48h0m0s [systemd:id:etcd.service unix:uid:0] true true",
	} {
		i, _ := p.Granted(identity.Node{Name: "rack1-07", Role: role})
		prints(t, want, i.User, i.Groups, i.Lifetime, i.Selectors, i.Privileged, i.EtcdClient)
	}
	n, _ := p.NodeByName("rack1-07")
	prints(t, rack.ID+" [10.0.1.7 fd00:1::7 10.0.9.0/24] rack [backup etcd]", n.EK.Hex(), n.Addresses, n.BootProfile, n.Identities)
	for i, want := range []string{
		"a aws 123456789012 eu-west-1 autoscaling-group/w ip-* private-dns-name 2h0m0s [backup]",
		"b gcp prod europe-west1 instance-group/w g-*  1h0m0s []",
		"c azure 00000000-0000-0000-0000-000000000001 westeurope scale-set/rg/w z-*  1h0m0s []",
	} {
		o := p.Pools[i]
		prints(t, want, o.Name, o.Cloud, o.Account, o.Region, o.MemberOf, o.NamePattern, o.NodeName, o.MaxAge, o.Identities)
	}
	same(t, p.Clouds, map[string]cloud.Settings{"azure": {
		Partition: "china", APIEndpoint: "https://api.example", ProofEndpoint: "https://proof.example", LoginEndpoint: "https://login.example",
		TLSCAFile: "/etc/spirelet/tls.crt", SignerCAFile: "/etc/spirelet/signer.crt",
	}})
}

// A file that leaves a setting out must keep its meaning too.
func TestTheDefaultsOfVersion1Stay(t *testing.T) {
	c := config.Default()
	prints(t, "auto /dev/tpmrm0 exec true true 5m0s 127.0.0.1:9810 INFO text",
		c.Evidence, c.TPM.Device, c.CredentialMode, c.Kubelet.Restart, c.APIServer.Restart, c.RestartSpread, c.Listen, c.Log.Level, c.Log.Format)
	p, err := policy.Parse("policy", []byte("{version: 1, cluster: {apiServer: https://cp}}"))
	must(t, err)
	prints(t, "/etc/kubernetes/pki/ca.crt true 96h0m0s 168h0m0s", p.Cluster.CAFile, p.Cluster.KubeProxy, p.Lifetimes.Client, p.Lifetimes.Serving)
}

func TestNewerSettingsAreRefusedByTheirVersionAndNotEdited(t *testing.T) {
	const newer = "laterKey: x\nversion: 2\n"
	path := promisetest.Sample(t, "v1/node").Path("/etc/spirelet/config.yaml")
	must(t, os.WriteFile(path, []byte(newer), 0o600))
	_, policyErr := policy.Load(path)
	for _, err := range []error{policyErr, config.Save(path, config.Membership{Server: "other:1"})} {
		if err == nil || !strings.Contains(err.Error(), `this release reads version 1, not "2"`) {
			t.Errorf("got %v", err)
		}
	}
	same(t, string(read(t, path)), newer)
}
