package kubeadmconfig

import (
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	secure      = "    endpoints: [\"https://e1:2379\", \"HTTPS://e2:2379\"]\n"
	defaultCA   = "    caFile: /etc/kubernetes/pki/etcd/ca.crt\n"
	defaultPair = "    certFile: /etc/kubernetes/pki/etcd/server.crt\n    keyFile: /etc/kubernetes/pki/etcd/server.key\n"
	ownCA       = "    caFile: /own/ca.crt\n"
	ownPair     = "    certFile: /own/c.crt\n    keyFile: /own/c.key\n"
	managedPair = "    certFile: " + layout.APIServerEtcdClientFile + "\n    keyFile: " + layout.APIServerEtcdClientFile + "\n"
)

func external(settings string) string { return "etcd:\n  external:\n" + settings }

func only(roles ...identity.Role) Options {
	return Options{VerifyKubelets: true, KubeProxy: true, Identities: append([]identity.Role{}, roles...)}
}

func TestAnExternalEtcdOnHTTPSGetsOnlyTheFilesThatItLacks(t *testing.T) {
	const plain = "    endpoints: [\"http://e1:2379\"]\n"
	for _, c := range []struct {
		from string
		o    Options
		want string
	}{
		{secure, everything, secure + defaultCA + defaultPair},
		{secure + "    caFile: \"\"\n    certFile:\n    keyFile: null\n", everything, secure + defaultCA + defaultPair},
		{secure + ownCA, everything, secure + ownCA + defaultPair},
		{secure + ownPair, everything, secure + ownPair + defaultCA},
		{secure + ownCA + ownPair, everything, secure + ownCA + ownPair},
		{plain, everything, plain},
		{plain, only(EtcdClient), plain},
		{secure, only(EtcdClient), secure + defaultCA + managedPair},
		{secure + ownCA + managedPair, everything, secure + ownCA + managedPair},
		{secure + ownCA + managedPair, only(), secure + ownCA + defaultPair},
		{secure + ownCA + managedPair, undo, secure + ownCA + defaultPair},
		{secure, undo, secure},
	} {
		for _, head := range []string{cluster3, cluster4} {
			got := mustEdit(t, head+external(c.from), c.o)
			if section, _, _ := strings.Cut(got, "apiServer:"); section != head+external(c.want) || strings.Contains(got, etcdCertFlag) {
				t.Errorf("from\n%sgot\n%s", c.from, got)
			}
			if again := mustEdit(t, got, c.o); again != got {
				t.Errorf("a second edit gave\n%s", again)
			}
		}
	}
}

func TestAGivenPairStaysWhileTheAPIServerRunsOnItsSVID(t *testing.T) {
	original := cluster4 + external(secure+ownCA+ownPair)
	got := mustEdit(t, original, only(EtcdClient))
	if !strings.HasPrefix(got, original) || !strings.Contains(got, etcdKeyFlag+"\n      value: "+layout.APIServerEtcdClientFile) || mustEdit(t, got, undo) != original {
		t.Errorf("got\n%s", got)
	}
}

func TestFilesGivenAsFlagsAreNotFilledIn(t *testing.T) {
	got := mustEdit(t, cluster3+"apiServer:\n  extraArgs: {etcd-cafile: /a, etcd-certfile: /b, etcd-keyfile: /c}\n"+external(secure), everything)
	if strings.Contains(got, "File:") {
		t.Errorf("got\n%s", got)
	}
}

func TestAPairGetsACAFileEvenIfAFlagNamesOne(t *testing.T) {
	for _, pair := range []string{"", ownPair} {
		got := mustEdit(t, cluster3+"apiServer:\n  extraArgs: {etcd-cafile: /own/ca.crt}\n"+external(secure+pair), everything)
		if !strings.Contains(got, ownCA) {
			t.Errorf("got\n%s", got)
		}
	}
}

func TestOurFolderIsMountedOnlyWhileKubeadmDoesNotMountItForEtcd(t *testing.T) {
	got := cluster4 + "certificatesDir: /srv/pki\n" + external(secure)
	for _, o := range []Options{everything, only(EtcdClient), everything, only()} {
		got = mustEdit(t, got, o)
		if strings.Contains(got, managedPair) == strings.Contains(got, volumeName) {
			t.Errorf("got\n%s", got)
		}
	}
}

func TestAnExternalEtcdThatCannotWorkIsRefused(t *testing.T) {
	for settings, want := range map[string]string{
		"    endpoints:\n      - https://e1:2379\n      - http://e2:2379\n": ":7: the etcd endpoints mix schemes",
		"    endpoints: [http://e1:2379, https://e2:2379]\n":                ":5: the etcd endpoints mix schemes",
		"    endpoints: [\"e1:2379\"]\n":                                    `:5: the etcd endpoint "e1:2379" is not a URL`,
		"    endpoints: {a: b}\n":                                           ":5: endpoints: expected a list",
		secure + "    certFile: /c.crt\n":                                   ":5: the external etcd has an incomplete key pair: /c.crt",
		secure + "    keyFile: /c.key\n":                                    ":5: the external etcd has an incomplete key pair: /c.key",
	} {
		for _, o := range []Options{everything, only(EtcdClient)} {
			if _, err := edit(cluster4+external(settings), o); err == nil || !strings.HasPrefix(err.Error(), "kubeadm.yaml"+want) {
				t.Errorf("got %v, want %s", err, want)
			}
		}
	}
}

func TestAVersionThatIsTooOldIsNamedWithHowToMigrate(t *testing.T) {
	_, err := edit("apiVersion: kubeadm.k8s.io/v1alpha2\nkind: MasterConfiguration\n"+external(secure), everything)
	if err == nil || !strings.HasPrefix(err.Error(), "kubeadm.yaml:1: apiVersion kubeadm.k8s.io/v1alpha2 is too old") ||
		!strings.Contains(hint.Of(err), "kubeadm config migrate") || !strings.Contains(hint.Of(err), "kubeadm 1.12, then 1.14, then 1.15, then 1.22") {
		t.Errorf("got %v, with the hint %s", err, hint.Of(err))
	}
}
