package join

import (
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
	"github.com/spirelet/spirelet/pkg/attest"
)

func hostWithOutputs(t *testing.T, outputs string) host {
	h := host{root: layout.Root(t.TempDir()), out: io.Discard}
	_, err := atomicfile.Ensure(h.root.Path(layout.ConfigFile), []byte("outputs: {"+outputs+"}"), 0o600, 0o755)
	must(t, err)
	return h
}

func TestJoinPreparesTheGoodOutputsAndLeaveClosesTheSandbox(t *testing.T) {
	var out strings.Builder
	j := &joining{host: hostWithOutputs(t, "app: {pem: /srv/app/a.pem}, bad: {pem: a.pem}")}
	j.out = &out
	var err error
	j.settings, err = config.LoadPartial(j.root.Path(layout.ConfigFile))
	must(t, err)
	must(t, j.prepareOutputs())
	if text, _ := os.ReadFile(j.root.Path(layout.OutputsDropIn)); !strings.Contains(string(text), "=-/srv/app\n") || !strings.Contains(out.String(), "output bad: ") {
		t.Errorf("the drop-in is\n%s\nand join said\n%s", text, &out)
	}
	must(t, j.releaseOutputs())
	if j.root.Has(layout.OutputsDropIn) || !j.root.Has("/srv/app") {
		t.Error("leave kept the drop-in, or took the folder")
	}
}

func TestApplyWaitsOnePollMoreForAnIdentityThatTheNodeLacks(t *testing.T) {
	for name, c := range map[string]struct {
		granted, stored bool
		want            time.Duration
	}{
		"a new identity":          {false, false, lifetime.SlowestPoll},
		"one that is granted":     {true, false, lifetime.SlowestPoll},
		"one that was withdrawn":  {false, true, lifetime.SlowestPoll},
		"one that the node holds": {true, true, 0},
	} {
		root := hostWithOutputs(t, "app: {pem: /srv/app/a.pem}").root
		settings, err := config.LoadPartial(root.Path(layout.ConfigFile))
		must(t, err)
		grant := attest.Grant{Node: "n1", PollSeconds: 180, Roles: []attest.Role{{Name: "kubelet-client", LifetimeSeconds: 86400}}}
		if c.granted {
			grant.Roles = append(grant.Roles, attest.Role{Name: "app", User: "app", LifetimeSeconds: 86400})
		}
		must(t, state.State{Grant: grant}.Save(root))
		if c.stored {
			_, err := atomicfile.Ensure(root.Path(layout.CredentialFile("app")), []byte("pem"), 0o600, 0o700)
			must(t, err)
		}
		if got := untilIdentitiesArrive(root, settings.Outputs); got != c.want {
			t.Errorf("%s: %v, want %v", name, got, c.want)
		}
	}
}

func TestLeaveToKubeadmIsRefusedWhileAStaticPodRunsOnAnOutput(t *testing.T) {
	h := hostWithOutputs(t, "app: {pem: /srv/app/a.pem}")
	must(t, h.checkNoPodNeedsOutputs())
	_, err := atomicfile.Ensure(h.root.Path(layout.APIServerManifest), []byte(`spec:
  containers: [{command: [a, --etcd-certfile=/in/a.pem], volumeMounts: [{name: v, mountPath: /in}]}]
  volumes: [{name: v, hostPath: {path: /srv/app}}]`), 0o600, 0o755)
	must(t, err)
	if err := h.checkNoPodNeedsOutputs(); err == nil || !strings.Contains(err.Error(), "output app") {
		t.Errorf("got %v", err)
	}
}
