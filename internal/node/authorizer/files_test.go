package authorizer

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

// These tests are of the files. test/cluster has a real API server on them.
type machine struct {
	t    *testing.T
	root layout.Root
	ca   *svidtest.CA
	*Keeper
	requests int
}

const (
	ourFlag   = "--" + configFlag + "=" + layout.AuthorizationFile
	siteHead  = "apiVersion: apiserver.config.k8s.io/v1\nkind: AuthorizationConfiguration\nauthorizers:\n"
	bootID    = "/proc/sys/kernel/random/boot_id"
	webhookKC = "/etc/site/webhook.conf"
)

var (
	webhookFlags = []string{"--authorization-mode=Node,Webhook,RBAC", "--authorization-webhook-config-file=/mnt/webhook.conf"}
	revocation   = denylist.List{Serial: 5, CloseFrom: 5, Entries: []denylist.Entry{{Reason: denylist.Revoked, Node: "thief", Enrolment: "aaaa"}}}
)

// newMachine returns a joined host that the release has prepared.
func newMachine(t *testing.T, flags ...string) *machine {
	m := &machine{t: t, root: layout.Root(t.TempDir()), ca: svidtest.NewCA(t)}
	for _, file := range []string{layout.APIServerCAFile, layout.StateFile, layout.KubeletDropIn, layout.KubeletKubeconfig, bootID, webhookKC} {
		m.put(file, "1")
	}
	m.put("/proc/uptime", "100.00 0")
	m.manifest(flags...)
	m.startDaemon()
	return m
}

func (m *machine) must(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

func (m *machine) put(file, text string) {
	m.t.Helper()
	_, err := atomicfile.Ensure(m.root.Path(file), []byte(text), 0o644, 0o755)
	m.must(err)
}

func (m *machine) read(file string) string {
	text, _ := os.ReadFile(m.root.Path(file))
	return string(text)
}

func (m *machine) remove(files ...string) {
	for _, file := range files {
		m.must(os.RemoveAll(m.root.Path(file)))
	}
}

func (m *machine) manifest(flags ...string) {
	m.put(layout.APIServerManifest, fmt.Sprintf(`spec: {volumes: [{name: site, hostPath: {path: /etc/site}}],
  containers: [{command: [kube-apiserver, "%s"], volumeMounts: [{name: site, mountPath: /mnt}]}]}`, strings.Join(flags, `", "`)))
}

func (m *machine) startDaemon() {
	m.Keeper = &Keeper{Root: m.root, Log: slog.New(slog.DiscardHandler), Roots: m.ca.Bundle, Connect: func() (*kubeapi.Client, string, error) {
		m.requests++
		return nil, "", errors.New("the node's certificate has expired")
	}}
	m.round()
}

func (m *machine) round() { m.Round(m.t.Context(), time.Now()) }

func (m *machine) grant(list denylist.List) {
	text, err := signed.Sign(m.ca.Signer(signed.SignerID(svidtest.Domain), time.Hour), list)
	m.must(err)
	m.Offer(text)
	m.round()
}

func (m *machine) wantSite(want string) {
	m.t.Helper()
	if site, err := parseSite([]byte(m.read(layout.AuthorizationFile))); err != nil || site.String() != want {
		m.t.Errorf("the site's authorizers are %q, %v; want %q", site, err, want)
	}
}

func (m *machine) wantWarnings(want ...string) {
	m.t.Helper()
	var got []string
	for _, warning := range m.Warnings() {
		if got = append(got, warning.Code); warning.Remedy == "" {
			m.t.Errorf("%s has no remedy", warning.Code)
		}
	}
	if !slices.Equal(got, want) {
		m.t.Errorf("the warnings are %v, want %v", m.Warnings(), want)
	}
}

func (m *machine) denies() bool { return strings.Contains(m.read(layout.AuthorizationFile), `"aaaa"`) }

func TestAnUpgradedDaemonWritesTheFilesAndFollowsTheFlagsUntilOursReplacesThem(t *testing.T) {
	m := newMachine(t, "--authorization-mode=Node,RBAC")
	m.wantSite("Node, RBAC")
	m.wantWarnings(status.CodeAuthorizerUnused)
	if !isIntact([]byte(m.read(layout.DenyKubeconfig))) || m.root.Has(layout.SiteAuthorizersFile) {
		t.Error("want a kubeconfig, and no file for kubeadm's own authorizers")
	}
	m.manifest(webhookFlags...)
	m.round()
	m.wantSite("Node, Webhook default, RBAC")
	m.manifest(ourFlag)
	m.startDaemon()
	m.wantSite("Node, Webhook default, RBAC")
	m.wantWarnings()
}

func TestASitesOwnFileStaysTheSource(t *testing.T) {
	m := newMachine(t, "--authorization-config=/mnt/own.yaml")
	if m.wantWarnings(status.CodeAuthorizerUnused, status.CodeSiteAuthorizers); m.root.Has(layout.AuthorizationFile) {
		t.Error("a file was made without the site's authorizers")
	}
	m.put("/etc/site/own.yaml", siteHead+"- {type: RBAC, name: rbac}")
	m.round()
	m.wantSite("RBAC")

	m.manifest(ourFlag)
	m.remove(layout.SiteAuthorizersFile)
	m.put("/etc/site/own.yaml", siteHead+"- {type: RBAC, name: rbac}\n- {type: AlwaysDeny, name: alwaysdeny}")
	m.round()
	if m.wantSite("RBAC"); m.host.edit.String() != "RBAC, AlwaysDeny" {
		t.Errorf("the edit to try is %q", m.host.edit)
	}
	_, err := Prepare(m.root, Options{})
	m.must(err)
	m.wantSite("RBAC") // it has not been seen to load
	_, err = Prepare(m.root, Options{Authorizers: []byte(m.read("/etc/site/own.yaml"))})
	m.must(err)
	m.wantSite("RBAC, AlwaysDeny")
	if _, err := os.Readlink(m.root.Path(layout.SiteAuthorizersFile)); err != nil {
		t.Errorf("the link is gone: %v", err)
	}
}

func TestEveryLostOrDamagedFileIsRepairedWithoutAnyServer(t *testing.T) {
	files := []string{layout.AuthorizationFile, layout.DenyKubeconfig, layout.SiteAuthorizersFile, layout.AuthorizerRecordFile, layout.AuthorizerSpareFile}
	faults := map[string]func(*machine){
		"our folder":   func(m *machine) { m.remove(path.Dir(layout.AuthorizationFile)) },
		"state folder": func(m *machine) { m.remove(layout.StateDir, layout.AuthorizationFile) },
		"another URL": func(m *machine) {
			m.put(layout.DenyKubeconfig, strings.Replace(m.read(layout.DenyKubeconfig), "https://127.0.0.1:0", "http://127.0.0.1:80", 1))
		},
	}
	for _, file := range files {
		faults["deleted "+file] = func(m *machine) { m.remove(file) }
		faults["emptied "+file] = func(m *machine) { m.put(file, "") }
		faults["cut "+file] = func(m *machine) { m.put(file, m.read(file)[:len(m.read(file))*3/4]) }
	}
	for name, fault := range faults {
		for how, repair := range map[string]func(*machine){"running": (*machine).round, "at boot": func(m *machine) { m.must(Repair(m.root)) }} {
			t.Run(name+" "+how, func(t *testing.T) {
				m := newMachine(t, webhookFlags...)
				m.manifest(ourFlag)
				m.grant(revocation)
				good := m.read(layout.AuthorizationFile)
				fault(m)
				repair(m)
				if m.read(layout.AuthorizationFile) != good || !m.denies() || !isIntact([]byte(m.read(layout.DenyKubeconfig))) {
					t.Errorf("the file is\n%s", m.read(layout.AuthorizationFile))
				}
			})
		}
	}
}

func TestAHostThatHasLostBothRecordsKeepsItsAuthorizers(t *testing.T) {
	m := newMachine(t, webhookFlags...)
	m.manifest(ourFlag)
	m.remove(layout.AuthorizerRecordFile, layout.AuthorizerSpareFile, layout.SiteAuthorizersFile)
	m.startDaemon()
	m.wantSite("Node, Webhook default, RBAC")
}

func TestAWorkerAndAResetHostGetNothingAndAskNothing(t *testing.T) {
	m := newMachine(t, ourFlag)
	m.grant(revocation)
	m.remove(layout.PKIDir, layout.ManifestDir) // a worker's
	m.requests = 0
	m.grant(revocation)
	m.must(Repair(m.root))
	if stopped, err := Stop(m.root); stopped || err != nil || m.root.Has(layout.PKIDir) || m.requests > 0 || m.Warnings() != nil {
		t.Errorf("stopped %v, %v, with %d requests", stopped, err, m.requests)
	}

	m.put(layout.APIServerCAFile, "1") // reset leaves it where certificatesDir is another
	m.remove(layout.KubeletKubeconfig)
	if m.round(); m.root.Has(layout.AuthorizationFile) {
		t.Error("a file was written after kubeadm reset")
	}
	_, err := Prepare(m.root, Options{})
	if m.must(err); m.denies() {
		t.Error("the former cluster's list came back")
	}
}

func TestAGrantsListCountsOnlyIfSignedAndNotOlder(t *testing.T) {
	m := newMachine(t, ourFlag)
	m.grant(revocation)
	m.startDaemon()
	m.grant(denylist.List{Serial: 4})
	m.ca = svidtest.NewCA(t)
	m.grant(denylist.List{Serial: 6})
	m.Offer(`{"serial": 7}`)
	if m.round(); !m.denies() {
		t.Error("the revocation is gone")
	}
}

func TestStopLastsUntilPrepareWhichForgetsTheSerial(t *testing.T) {
	m := newMachine(t, ourFlag)
	m.grant(revocation)
	stop := func() {
		stopped, err := Stop(m.root)
		if m.must(err); !stopped || m.denies() {
			t.Fatal("it still denies")
		}
	}
	stop()
	m.must(Resume(m.root))
	if !m.denies() {
		t.Error("Resume lost the list")
	}
	stop()
	m.remove(layout.AuthorizationFile)
	m.startDaemon()
	m.grant(revocation)
	if m.wantSite("Node, RBAC"); m.denies() || m.Revocation().CloseFrom != 0 {
		t.Error("the daemon denies again")
	}
	m.wantWarnings(status.CodeDenialStopped)
	_, err := Prepare(m.root, Options{})
	m.must(err)
	if m.grant(denylist.List{Serial: 1, Entries: revocation.Entries}); !m.denies() {
		t.Error("a new server's list was not taken")
	}
}

func TestARevocationKeepsItsMomentThroughRoutineListsAndADaemonsRestartButNotAReboot(t *testing.T) {
	m := newMachine(t, ourFlag)
	m.grant(revocation)
	m.put("/proc/uptime", "160.00 0")
	m.grant(denylist.List{Serial: 6, CloseFrom: 5})
	m.remove(layout.AuthorizationFile)
	m.startDaemon()
	if got := m.Revocation(); got.CloseFrom != 5 || got.Loaded || time.Since(got.Written).Round(10*time.Second) != time.Minute {
		t.Errorf("got %+v", got)
	}
	m.put(bootID, "2")
	if got := m.Revocation(); got.CloseFrom != 5 || !got.Written.IsZero() {
		t.Errorf("after a reboot: %+v", got)
	}
}

func TestALaterReleasesRecordIsLeftAlone(t *testing.T) {
	m := newMachine(t, ourFlag)
	m.grant(revocation)
	m.put(layout.AuthorizerRecordFile, `{"version": 2}`)
	if m.round(); !m.denies() || !errors.Is(Repair(m.root), versioned.ErrNewer) {
		t.Error("it was overwritten")
	}
	m.wantWarnings(status.CodeAuthorizerFailed)
}

func TestVersion1OfTheRecordOpensWhole(t *testing.T) {
	got, err := loadRecord(promisetest.Sample(t, "v1/authorizer"), false)
	want := record{
		Version: 1, List: revocation, Written: uptimeMark{5, "1", 100 * time.Second}, Stopped: true,
		Site: string(chain{builtIn("RBAC")}.encode()), Link: "/etc/site/own.yaml", Flags: []string{"--authorization-config=/mnt/own.yaml"},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestTheFixedPartOfTheExpressionFitsBesideTheLongestList(t *testing.T) {
	if size := len(expression(denylist.Rules{Enforce: true}, 1<<64-1, filePrefix+strings.Repeat("0", 16))); size > denylist.MaxExpression-denylist.MaxText {
		t.Errorf("it has %d characters", size)
	}
}
