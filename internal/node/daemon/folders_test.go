package daemon

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/workload"
)

const goodConfig = "trustDomain: test.example\nserver: 127.0.0.1:1\n"

// loseFolder starts a daemon's folders, deletes path, and returns how long the daemon stays, up to an hour.
func (d *daemon) loseFolder(t *testing.T, path string, installed sink.Installed) time.Duration {
	d.folders = takeOver(d.Root, d.Log)
	d.put(t, "", layout.StatusSocket, layout.BinaryLink)
	defer d.folders.hold()()
	must(t, os.RemoveAll(d.Root.Path(path)))
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	start := time.Now()
	if err := d.folders.watch(ctx, func() sink.Installed { return installed }); err == nil && ctx.Err() == nil {
		t.Fatal("it ended without an error")
	}
	return time.Since(start)
}

func TestTheNextDaemonGetsAllThatWasInADeletedStateFolder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, client := newDaemon(t), svidtest.NewCA(t).Node("node1", identity.KubeletClient, time.Hour)
		d.put(t, goodConfig, layout.ConfigFile)
		d.put(t, "kept", layout.HostKeyFile, layout.StateFile, layout.BundleFile)
		d.loseFolder(t, layout.StateDir, sink.Installed{Credentials: map[identity.Role]*workload.Credential{identity.KubeletClient: client}})

		next := takeOver(d.Root, d.Log)
		for path, want := range map[string]string{layout.HostKeyFile: "kept", layout.StateFile: "kept", layout.BundleFile: "kept", layout.KubeletClientFile: string(client.PEM())} {
			if got, err := os.ReadFile(d.Root.Path(path)); string(got) != want {
				t.Errorf("%s is not as it was: %v", path, err)
			}
		}
		if next.restarts != 1 || d.has(handoverFiles[0]) {
			t.Errorf("%d restarts; the handover is left: %t", next.restarts, d.has(handoverFiles[0]))
		}
	})
}

func TestRestartsForALostFolderBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDaemon(t)
		d.put(t, goodConfig, layout.ConfigFile)
		paths := []string{layout.StateDir, layout.StatusSocket, filepath.Dir(layout.StatusSocket), layout.RunDir}
		for i, seconds := range []float64{5, 10, 20, 40, 80, 160, 320, 600, 600} {
			if stayed := d.loseFolder(t, paths[i%len(paths)], sink.Installed{}); stayed.Seconds() != seconds {
				t.Errorf("restart %d came after %s", i+1, stayed)
			}
		}
	})
}

func TestTheDaemonStaysIfARestartIsNeedlessOrWouldFail(t *testing.T) {
	for path, settings := range map[string]string{"/etc/kubernetes": goodConfig, layout.KubeletDir: goodConfig, layout.StateDir: "colour: red"} {
		synctest.Test(t, func(t *testing.T) {
			d := newDaemon(t)
			d.put(t, settings, layout.ConfigFile, layout.KubeletKubeconfig, layout.KubeletClientFile)
			if stayed := d.loseFolder(t, path, sink.Installed{}); stayed < time.Hour || (len(d.folders.problems()) == 0) != (settings == goodConfig) {
				t.Errorf("without %s it stayed for %s, with %+v", path, stayed, d.folders.problems())
			}
		})
	}
}

func TestAHandoverReplacesNothingThatAJoinHasWrittenSince(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDaemon(t)
		d.put(t, goodConfig, layout.ConfigFile)
		d.put(t, "former", layout.StateFile, layout.BundleFile)
		d.loseFolder(t, layout.StateDir, sink.Installed{})
		d.put(t, "joined", layout.StateFile, layout.BundleFile)
		takeOver(d.Root, d.Log)
		if got, err := os.ReadFile(d.Root.Path(layout.BundleFile)); string(got) != "joined" {
			t.Errorf("the roots are %q: %v", got, err)
		}
	})
}
