package cafiles_test

import (
	"crypto/x509"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/cafiles"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

const kubeadmsConfig = "authentication: {x509: {clientCAFile: " + layout.ClusterCAFile + "}}\n"

// host is a node. Its CAs are named by letters: C and D are cluster CAs, R and S roots, and X is operator-added.
type host struct {
	t    *testing.T
	root layout.Root
	cas  map[rune]*svidtest.CA
}

func newHost(t *testing.T) *host {
	h := &host{t, layout.Root(t.TempDir()), map[rune]*svidtest.CA{}}
	for _, name := range "CDRSX" {
		h.cas[name] = svidtest.NewCA(t)
	}
	h.put(layout.ClusterCAFile, "C")
	return h
}

func (h *host) set(names string) (set certset.Set) {
	for _, name := range names {
		set = append(set, h.cas[name].Root)
	}
	return set
}

func (h *host) write(path, text string) {
	h.t.Helper()
	if _, err := atomicfile.Ensure(h.root.Path(path), []byte(text), 0o644, 0o755); err != nil {
		h.t.Fatal(err)
	}
}

func (h *host) put(path, names string) { h.write(path, string(h.set(names).PEM())) }

// startKubelet starts one that has read config.
func (h *host) startKubelet(config string, flags ...string) (stop func()) {
	h.write(layout.KubeletConfigFile, config)
	args := []string{"/usr/bin/kubelet", "--kubeconfig=k", "--client-ca-file=" + layout.KubeletClientCAFile, "--config", layout.KubeletConfigFile}
	return processtest.Start(h.t, h.root, processtest.Process{Args: append(args, flags...), Age: -time.Second})
}

// keep is one round of a daemon that has just started, so nothing is carried over in memory.
func (h *host) keep(clusterCA, roots string, edits ...func(*cafiles.Trusted)) certset.Set {
	h.t.Helper()
	now := cafiles.Trusted{ClusterCA: h.set(clusterCA), Roots: h.set(roots), RootsFromSPIRE: true}
	for _, edit := range edits {
		edit(&now)
	}
	unknown, err := (&cafiles.Keeper{Root: h.root, Log: slog.New(slog.DiscardHandler)}).Keep(now)
	if err != nil {
		h.t.Fatal(err)
	}
	return unknown
}

func (h *host) expect(path, want string) {
	h.t.Helper()
	current, err := certset.Read(h.root.Path(path))
	got := ""
	for _, name := range "CDRSX" {
		if current.HasAny(h.set(string(name)).Digests()...) {
			got += string(name)
		}
	}
	if got != want || err != nil {
		h.t.Errorf("%s holds %q, want %q (%v)", path, got, want, err)
	}
}

func TestTheKubeletsClientCAFollowsBothReplacementsAndKeepsTheOperators(t *testing.T) {
	for path, config := range map[string]string{
		layout.ClusterCAFile:       kubeadmsConfig,
		"/var/lib/kubelet/own.crt": "authentication: {x509: {clientCAFile: own.crt}}\n",
	} {
		h := newHost(t)
		h.put(path, "CX")
		h.startKubelet(config)
		for _, step := range [][3]string{{"C", "R", "CRX"}, {"C", "RS", "CRSX"}, {"CD", "S", "CDSX"}, {"D", "S", "DSX"}} {
			h.keep(step[0], step[1])
			h.expect(layout.KubeletClientCAFile, step[2])
		}
		h.write(path, "") // in the middle of an edit
		h.keep("D", "S")
		h.expect(layout.KubeletClientCAFile, "DSX")
	}
}

func TestAKubeletThatDoesNotAuthorizeGetsNothingBeyondWhatTheOperatorGaveIt(t *testing.T) {
	const open, own = "authorization: {mode: AlwaysAllow}\n", "authentication: {x509: {clientCAFile: /own.crt}}\n"
	for name, tc := range map[string]struct {
		config string
		flags  []string
		want   string
	}{
		"by its file":           {kubeadmsConfig + open, nil, "C"},
		"by a flag":             {kubeadmsConfig, []string{"--authorization-mode=AlwaysAllow"}, "C"},
		"by a drop-in":          {kubeadmsConfig, []string{"--config-dir=/conf.d"}, "C"},
		"by having no file":     {kubeadmsConfig, []string{"--config=", "--client-ca-file=" + layout.ClusterCAFile}, "C"},
		"with an operator's CA": {own + open, nil, "X"},
		"with no client CA":     {open, nil, ""},
		"unless a flag says so": {kubeadmsConfig + open, []string{"--authorization-mode", "Webhook"}, "CR"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t)
			h.put("/own.crt", "X")
			h.write("/conf.d/10-open.conf", open)
			stop := h.startKubelet(kubeadmsConfig)
			h.keep("C", "R")
			h.expect(layout.KubeletClientCAFile, "CR")
			stop()
			h.startKubelet(tc.config, tc.flags...)
			h.keep("C", "R")
			h.expect(layout.KubeletClientCAFile, tc.want)
		})
	}
}

func TestRootsAreNotAddedUntilARunningKubeletIsKnownToAuthorize(t *testing.T) {
	h := newHost(t)
	h.write(layout.KubeletConfigFile, kubeadmsConfig)
	h.keep("C", "R")
	h.expect(layout.KubeletClientCAFile, "C")

	args := []string{"kubelet", "--kubeconfig=k", "--config=" + layout.KubeletConfigFile}
	processtest.Start(t, h.root, processtest.Process{Args: args, Age: -time.Second, UID: 1000})
	processtest.Start(t, h.root, processtest.Process{Args: args, Age: -time.Second, InnerPID: 1})
	stop := processtest.Start(t, h.root, processtest.Process{Args: args, Age: time.Hour}) // it read an earlier file
	h.keep("C", "R")
	h.expect(layout.KubeletClientCAFile, "C")

	stop()
	stop = h.startKubelet(kubeadmsConfig)
	h.keep("C", "R")
	stop()
	h.keep("C", "RS") // a stopped kubelet loses nothing
	h.expect(layout.KubeletClientCAFile, "CRS")
}

func TestTheKubeletHasAClientCAFileBeforeAnyGrant(t *testing.T) {
	h := newHost(t)
	for range 2 {
		if err := cafiles.EnsureClientCA(h.root); err != nil {
			t.Fatal(err)
		}
		h.expect(layout.KubeletClientCAFile, "")
		h.write(layout.KubeletClientCAFile, "")
	}
}

func TestAWorkersClusterCAFollowsAndAControlPlanesDoesNot(t *testing.T) {
	for marker, want := range map[string]string{"/nothing": "DX", layout.ClusterCAKeyFile: "CX", layout.APIServerManifest: "CX"} {
		h := newHost(t)
		h.put(layout.ClusterCAFile, "CX")
		h.write(marker, "")
		for _, granted := range []string{"C", "CD", "D"} {
			h.keep(granted, "R")
		}
		h.expect(layout.ClusterCAFile, want)
	}
}

func newControlPlane(t *testing.T) *host {
	h := newHost(t)
	h.put(layout.APIServerCAFile, "RC")
	h.write(layout.APIServerManifest, "- --client-ca-file="+layout.APIServerCAFile)
	h.keep("C", "R")
	return h
}

func TestTheAPIServersFileIsNotWrittenWhileItHoldsTheRightSet(t *testing.T) {
	h := newControlPlane(t)
	if text, _ := os.ReadFile(h.root.Path(layout.APIServerCAFile)); string(text) != string(h.set("RC").PEM()) {
		t.Error("it was written, which restarts the API server")
	}
}

func TestTheAPIServerDropsARootOnlyWhenSPIREHasRevokedItAndTheNodeHasLeftIt(t *testing.T) {
	h := newControlPlane(t)
	h.keep("C", "RS")
	h.expect(layout.APIServerCAFile, "CRS")
	h.keep("C", "S", func(now *cafiles.Trusted) { now.RootsFromSPIRE = false })
	h.expect(layout.APIServerCAFile, "CRS")
	under := func(root rune) []*x509.Certificate {
		return h.cas[root].Node("cp", identity.KubeletClient, time.Hour).Chain()
	}
	h.keep("C", "S", func(now *cafiles.Trusted) { now.ClientChain = under('R') })
	h.expect(layout.APIServerCAFile, "CRS")
	h.keep("C", "S", func(now *cafiles.Trusted) { now.ClientChain = under('S') })
	h.expect(layout.APIServerCAFile, "CS")
}

func TestJoiningAControlPlaneToAnotherServerDropsNoRoot(t *testing.T) {
	h := newControlPlane(t)
	h.keep("C", "S")
	h.expect(layout.APIServerCAFile, "CR") // nor does that server get in unasked
	h.put(layout.APIServerCAFile, "CRS")
	if unknown := h.keep("C", "S"); !unknown.Equal(h.set("R")) {
		t.Errorf("%d unknown CAs are reported, want the former root", len(unknown))
	}
	h.expect(layout.APIServerCAFile, "CRS")
}

func TestTheAPIServerDropsAClusterCAOnlyWhenTheGrantAndTheHostBothHave(t *testing.T) {
	h := newControlPlane(t)
	for _, step := range [][3]string{{"C", "CD", "CDR"}, {"C", "D", "CDR"}, {"", "D", "CDR"}, {"D", "CD", "CDR"}, {"D", "D", "DR"}} {
		h.put(layout.ClusterCAFile, step[0])
		h.keep(step[1], "R")
		h.expect(layout.APIServerCAFile, step[2])
	}
}

func TestTheAPIServersFileIsRestoredButNotAfterUnprepareOrAReset(t *testing.T) {
	h := newControlPlane(t)
	remove := func(path string) {
		if err := os.Remove(h.root.Path(path)); err != nil {
			t.Fatal(err)
		}
	}
	for _, damage := range []func(){func() { h.write(layout.APIServerCAFile, "") }, func() { remove(layout.APIServerCAFile) }} {
		damage()
		h.keep("C", "R")
		h.expect(layout.APIServerCAFile, "CR")
	}
	h.put(layout.APIServerCAFile, "C")
	h.keep("C", "R")
	h.expect(layout.APIServerCAFile, "C")

	remove(layout.APIServerManifest)
	remove(layout.APIServerCAFile)
	h.keep("C", "R")
	if _, err := os.Stat(h.root.Path(layout.APIServerCAFile)); err == nil {
		t.Error("it came back after a reset")
	}
}

func TestThePinsFollowTheRootsAndTheRestOfTheConfigurationStays(t *testing.T) {
	h := newHost(t)
	pin := func(name string) string { return h.set(name).Digests()[0].String() }
	h.write(layout.ConfigFile, "# ours\nversion: 1\ncaHashes: [\""+pin("R")+"\"]\n")
	expect := func(r, s bool) {
		t.Helper()
		data, _ := os.ReadFile(h.root.Path(layout.ConfigFile))
		if text := string(data); strings.Contains(text, pin("R")) != r || strings.Contains(text, pin("S")) != s || !strings.HasPrefix(text, "# ours") {
			t.Errorf("got:\n%s", text)
		}
	}
	h.keep("C", "S", func(now *cafiles.Trusted) { now.RootsFromSPIRE = false })
	expect(true, false)
	h.keep("C", "RS")
	expect(true, true)
	h.keep("C", "S")
	expect(false, true)
}

func TestAPodThatCallsItselfKubeletAddsNoClientCA(t *testing.T) {
	for _, cgroup := range []string{"/kubepods/besteffort/pod1/2", "/system.slice/containerd.service"} {
		h := newHost(t)
		h.put("/tmp/pod/ca.crt", "S")
		h.write("/tmp/pod/config.yaml", "authentication: {x509: {clientCAFile: /tmp/pod/ca.crt}}")
		// With hostPID, it is root's process in the host's PID namespace.
		processtest.Start(t, h.root, processtest.Process{Args: []string{"kubelet", "--kubeconfig=k", "--config=/tmp/pod/config.yaml"}, Age: -time.Second, Cgroup: cgroup})
		h.startKubelet(kubeadmsConfig)
		h.keep("C", "R")
		h.expect(layout.KubeletClientCAFile, "CR")
	}
}
