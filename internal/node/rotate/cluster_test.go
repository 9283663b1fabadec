package rotate_test

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func (w *world) joinKubelet(server string) {
	w.write(layout.KubeletDropIn, "")
	w.write(layout.KubeletKubeconfig, string(kubelet.Kubeconfig(server, config.ModeExec)))
}

func (w *world) wantIn(path, text string) {
	w.t.Helper()
	if content := w.read(path); !strings.Contains(content, text) {
		w.t.Fatalf("%s lacks %q:\n%s", path, text, content)
	}
}

func TestANewEndpointAndCAAreUsedOnceTheyWork(t *testing.T) {
	running(t, func(w *world, _ byRole) {
		w.joinKubelet("https://cp:6443")
		secondRoot := svidtest.NewCA(t).PEM()
		w.set(func() {
			w.grant.APIServer, w.grant.ClusterCA = "https://lb:6443", w.grant.ClusterCA+secondRoot
			w.answer = func(cluster state.State) error {
				if cluster.APIServer == "https://lb:6443" {
					return errors.New("no such host")
				}
				return nil
			}
		})
		w.wantOnDisk(client, w.offerNew(client))
		w.find(w.status().Warnings, status.CodeClusterUnconfirmed)
		w.wantIn(layout.KubeletKubeconfig, "https://cp:6443")
		w.wantIn(layout.StateFile, "https://cp:6443")

		w.pass(10 * time.Minute)
		if n := len(w.checks); n > 5 {
			t.Errorf("%d attestations while waiting", n)
		}

		w.apiAnswers(nil)
		w.pass(2 * time.Minute)
		for _, path := range []string{layout.KubeletKubeconfig, layout.KubeProxyKubeconfig, layout.StateFile} {
			w.wantIn(path, "https://lb:6443")
		}
		w.wantIn(layout.KubeletCAFile, secondRoot)
		w.wantIn(layout.KubeProxyCAFile, secondRoot)
	})
}

func TestKubeletConfKeepsOnlyALocalAPIServerWhenTheEndpointChanges(t *testing.T) {
	for own, want := range map[string]string{"https://127.0.0.1:6443": "https://127.0.0.1:6443", "https://cp.example:6443": "https://lb:6443"} {
		running(t, func(w *world, _ byRole) {
			w.joinKubelet(own)
			w.offerNew(client)
			w.wantIn(layout.KubeletKubeconfig, own)
			w.set(func() { w.grant.APIServer = "https://lb:6443" })
			w.offerNew(client)
			w.wantIn(layout.KubeletKubeconfig, want)
		})
	}
}

func TestTheAgentIsRestartedOnceForANewLifetime(t *testing.T) {
	running(t, func(w *world, _ byRole) {
		w.set(func() { w.grant.Roles[0].LifetimeSeconds = 4 * 86400 })
		w.offerNew(client)
		w.offerNew(client)
		w.wantIn(layout.StateFile, "345600")
		if w.restarts != 1 {
			t.Errorf("%d restarts, want 1", w.restarts)
		}
	})
}

// askForPoll also grants lifetimes that are long enough for a slow poll.
func (w *world) askForPoll(seconds int64) {
	w.set(func() {
		w.grant.PollSeconds = seconds
		for i := range w.grant.Roles {
			w.grant.Roles[i].LifetimeSeconds = 86400
		}
	})
}

func TestTheAgentIsRestartedOnceWhenTheFleetNeedsASlowerPoll(t *testing.T) {
	running(t, func(w *world, _ byRole) {
		before := w.restarts
		for i, seconds := range []int64{5, 30, 30} {
			w.askForPoll(seconds)
			w.offerNew(client)
			if got := w.restarts - before; got != min(i, 1) {
				t.Errorf("%d restarts after grant %d, of %d s", got, i, seconds)
			}
		}
	})
}

func TestTheAgentIsRestartedOnceForARoleThatNeedsAQuickPoll(t *testing.T) {
	for _, role := range []attest.Role{{Name: "brief", User: "brief", LifetimeSeconds: 30}, {Name: "direct", User: "direct", LifetimeSeconds: 86400, Direct: true}} {
		running(t, func(w *world, _ byRole) {
			w.askForPoll(30)
			w.offerNew(client)
			before := w.restarts
			w.set(func() { w.grant.Roles = append(w.grant.Roles, role) })
			w.offerNew(client)
			w.offerNew(client)
			if w.restarts != before+1 {
				t.Errorf("%s: %d restarts, want 1", role.Name, w.restarts-before)
			}
		})
	}
}

func TestKubeletConfDoesNotComeBackAfterKubeadmReset(t *testing.T) {
	running(t, func(w *world, _ byRole) {
		w.joinKubelet("https://cp:6443")
		w.offerAll()
		w.must(os.Remove(w.root.Path(layout.KubeletKubeconfig)))
		w.offerAll()
		w.pass(time.Minute)
		if _, err := os.Stat(w.root.Path(layout.KubeletKubeconfig)); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("kubelet.conf: %v", err)
		}
	})
}

func TestFileModeAppliesOnlyForLongLifetimes(t *testing.T) {
	simulate(t, func(w *world) {
		w.mode = config.ModeFile
		w.joinKubelet("https://cp:6443")
		w.start()
		w.wantIn(layout.KubeletClientFile, "placeholder") // the kubelet exits on a file that is absent
		w.offerAll()
		w.wantIn(layout.KubeletKubeconfig, "client-certificate: "+layout.KubeletClientFile)
		w.wantIn(layout.KubeProxyKubeconfig, "client-key: "+layout.KubeProxyClientFile)

		w.set(func() { w.grant.Roles[0].LifetimeSeconds = 14 * 60 })
		w.offerNew(client)
		w.wantIn(layout.KubeletKubeconfig, "command: "+layout.BinaryLink)
		w.find(w.status().Warnings, status.CodeFileMode)
	})
}

func TestKubeletConfIsLeftToAWriterAndKeepsItsAPIServer(t *testing.T) {
	const local = "https://127.0.0.1:6443"
	running(t, func(w *world, _ byRole) {
		w.joinKubelet("https://cp:6443")
		w.pass(time.Minute)
		path := w.root.Path(layout.KubeletKubeconfig)
		truncate := func() *os.File {
			file, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
			w.must(errors.Join(err, os.Chtimes(path, time.Now(), time.Now()))) // to the simulated time
			return file
		}
		file := truncate()
		w.pass(6 * time.Second)
		_, err := file.Write(kubelet.Kubeconfig(local, config.ModeExec))
		w.must(errors.Join(err, file.Close()))
		w.pass(time.Minute)
		w.wantIn(layout.KubeletKubeconfig, local)

		w.must(truncate().Close()) // a writer that died
		w.pass(30 * time.Second)
		w.wantIn(layout.KubeletKubeconfig, local)
	})
}
