package join

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubeadmcert"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

// refuses reports whether err holds want, or is nil when want is empty.
func refuses(err error, want string) bool {
	if err == nil {
		return want == ""
	}
	return want != "" && strings.Contains(err.Error(), want)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestARunAfterACrashContinuesTheSameKindOfJoin(t *testing.T) {
	type write struct {
		path string
		data []byte // nil removes the file
		then joinKind
	}
	ours := kubelet.Kubeconfig("https://cp", config.ModeExec)
	theirs := kubeadmcert.Kubeconfig("https://cp", []byte("ca"), "/nowhere")
	some := []byte("x")
	adopting, err := json.Marshal(journal{journalVersion, theirs})
	must(t, err)
	tokenJoin := []write{{layout.KubeletConfigFile, some, fresh}, {layout.KubeletKubeconfig, theirs, adoption}}
	freshJoin := []write{
		{layout.StateFile, some, fresh},
		{layout.JournalFile, []byte(`{"version":1}`), fresh},
		{layout.KubeletDropIn, kubelet.RenderDropIn(true), fresh},
		{layout.KubeletKubeconfig, ours, fresh},
		{layout.KubeletConfigFile, some, fresh},
		{layout.JournalFile, nil, refresh},
	}
	for name, writes := range map[string][]write{
		"a join": freshJoin,
		"an adoption": append(slices.Clone(tokenJoin), []write{
			{layout.StateFile, some, adoption},
			{layout.JournalFile, adopting, adoption},
			{layout.KubeletDropIn, kubelet.RenderDropIn(true), adoption},
			{layout.KubeletKubeconfig, ours, adoption},
			{layout.JournalFile, nil, refresh},
		}...),
		"a power cut empties kubelet.conf": append(slices.Clone(freshJoin), write{layout.KubeletKubeconfig, []byte{}, refresh}),
		"kubeadm reset": append(slices.Clone(freshJoin), []write{
			{layout.KubeletConfigFile, nil, fresh},
			{layout.KubeletKubeconfig, nil, fresh},
		}...),
		"the way back": append(slices.Clone(freshJoin), []write{
			{layout.KubeletKubeconfig, theirs, adoption},
			{layout.KubeletDropIn, nil, adoption},
		}...),
	} {
		h := &host{root: layout.Root(t.TempDir())}
		for i, w := range writes {
			if w.data == nil {
				must(t, h.remove(w.path))
			} else {
				put(t, h, w.path, w.data)
			}
			found, err := h.inspect()
			if err != nil || found.joinKind() != w.then {
				t.Errorf("%s, after write %d (%s): got kind %d, %v; want %d", name, i, w.path, found.joinKind(), err, w.then)
			}
		}
	}
}

func put(t *testing.T, h *host, path string, data []byte) {
	t.Helper()
	_, err := atomicfile.Ensure(h.root.Path(path), data, 0o600, 0o755)
	must(t, err)
}

func TestFilesThatCannotBeUnderstoodAreNotWrittenOver(t *testing.T) {
	for path, data := range map[string]string{layout.KubeletKubeconfig: "{", layout.JournalFile: `{"version":2}`} {
		h := &host{root: layout.Root(t.TempDir())}
		put(t, h, path, []byte(data))
		if _, err := h.inspect(); !refuses(err, path) {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func TestANodeKeepsItsNameAndCluster(t *testing.T) {
	old, current, other := svidtest.NewCA(t).PEM(), svidtest.NewCA(t).PEM(), svidtest.NewCA(t).PEM()
	grant := state.State{Grant: attest.Grant{Node: "node1", ClusterCA: current + old}}
	for _, c := range []struct{ name, ca, want string }{
		{"node1", old, ""},
		{"node2", current, "is the node node2, but the server calls it node1"},
		{"node1", other, "another cluster"},
		{"node1", "", "another cluster"},
	} {
		if err := checkSameNode(c.name, []byte(c.ca), grant, "kubeadm reset"); !refuses(err, c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func nodeAt(t *testing.T, address, ready, message string) (n node) {
	t.Helper()
	must(t, json.Unmarshal(fmt.Appendf(nil, `{"status": {"conditions": [{"type": "Ready", "status": %q, "message": %q}],
		"addresses": [{"type": "Hostname", "address": "node1"}, {"type": "InternalIP", "address": %q}]}}`, ready, message, address), &n))
	return n
}

func TestANodeThatAnotherMachineKeepsReadyIsNotTakenOver(t *testing.T) {
	for _, c := range []struct{ address, ready, want string }{
		{"10.0.0.1", "True", ""},
		{"10.0.0.2", "Unknown", ""},
		{"10.0.0.2", "True", "not this machine"},
	} {
		if err := checkNotInUse(nodeAt(t, c.address, c.ready, ""), addresses("10.0.0.1")); !refuses(err, c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestOnlyAMissingCNICountsAsJoined(t *testing.T) {
	const cni = "container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady"
	for message, want := range map[string]bool{cni: true, "[container runtime is down, " + cni + "]": false, "PLEG is not healthy": false} {
		if nodeAt(t, "10.0.0.1", "False", message).lacksOnlyCNI() != want {
			t.Errorf("%q: want %v", message, want)
		}
	}
}

func TestJoinWaitsOutABusyServerAndWithWaitAnOutageAndAMissingEnrolment(t *testing.T) {
	for _, c := range []struct {
		err   error
		wait  bool
		tries int
	}{
		{errors.New("connection refused"), false, 1},
		{errors.New("connection refused"), true, 4},
		{wire.ParseBusy(errors.New("nodeattestor(spirelet): the server is busy with more machines")), false, 4},
		{&attest.Refusal{Code: wire.CodeNotEnrolled}, true, 4},
		{&attest.Refusal{Code: wire.CodeRevoked}, true, 1},
		{fmt.Errorf("spire: %w", serverconn.ErrWrongPin), true, 1},
	} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			j, tries := &joining{host: host{out: &out}, Options: Options{Wait: c.wait}}, 0
			err := j.retry(t.Context(), func() error {
				if tries++; tries < 4 {
					return c.err
				}
				return nil
			})
			if tries != c.tries || (err == nil) != (tries == 4) || strings.Count(out.String(), "[wait]") > 1 {
				t.Errorf("%v: %d tries, %v\n%s", c.err, tries, err, &out)
			}
		})
	}
}

func TestASecondRunIsLockedOut(t *testing.T) {
	h := &host{root: layout.Root(t.TempDir())}
	first, err := h.lock()
	must(t, err)
	if _, err := h.lock(); !refuses(err, "another spirelet join or leave") {
		t.Errorf("got %v", err)
	}
	must(t, first.Unlock())
	second, err := h.lock()
	must(t, err)
	must(t, second.Unlock())
}

func TestRemovingTheStateSparesAServerOnTheSameHost(t *testing.T) {
	h := &host{root: layout.Root(t.TempDir())}
	server := []string{layout.PolicyFile, layout.ServerConfigFile, layout.ServerStateDir + "/root.key"}
	for _, path := range append(server, layout.StateFile, layout.KubeletClientFile) {
		put(t, h, path, nil)
	}
	must(t, removeState(h.root))
	must(t, removeState(h.root))
	if _, err := os.Stat(h.root.Path(layout.StateDir)); err == nil || slices.ContainsFunc(server, func(path string) bool { return !h.root.Has(path) }) {
		t.Error("the wrong files are left")
	}
}

func TestAKilledRunsTemporaryFilesAreRemoved(t *testing.T) {
	h, leftover := &host{root: layout.Root(t.TempDir())}, layout.StateDir+"/.join.json123"
	put(t, h, leftover, nil)
	put(t, h, layout.JournalFile, nil)
	must(t, h.removeLeftovers())
	if h.root.Has(leftover) || !h.root.Has(layout.JournalFile) {
		t.Error("the wrong files are left")
	}
}

func TestARollbackOutlivesAnInterrupt(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	interrupt()
	h := &host{out: io.Discard}
	if err := h.rollBack(ctx, ctx.Err(), func(ctx context.Context) error { return ctx.Err() }); err.Error() != ctx.Err().Error() {
		t.Errorf("got %v", err)
	}
}

func TestKubeadmsWarningsAreShownButNotThoseWeCause(t *testing.T) {
	got := preflightWarnings(withoutChecks("[preflight] Running\n\t[WARNING Swap]: swap is on\n\t[WARNING Ours]: exists\n", []string{"Ours"}))
	if !slices.Equal(got, []string{"Swap: swap is on"}) {
		t.Errorf("got %q", got)
	}
}

func TestOnlyANodesOwnServerMayNameAWhollyNewClusterCA(t *testing.T) {
	var previous state.State
	previous.Node, previous.ClusterCA = "node1", svidtest.NewCA(t).PEM()
	j := &joining{grant: previous}
	j.grant.ClusterCA, j.settings.Server = svidtest.NewCA(t).PEM(), "spire:8081"
	for address, want := range map[string]string{"spire:8081": "", "other:8081": "another cluster"} {
		if j.Address = address; !refuses(j.checkRejoin(previous), want) {
			t.Errorf("%s: got %v, want %q", address, j.checkRejoin(previous), want)
		}
	}
}
