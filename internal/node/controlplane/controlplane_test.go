package controlplane

import (
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

type certs = certset.Set

func put(t *testing.T, root layout.Root, path, text string) {
	t.Helper()
	if _, err := atomicfile.Ensure(root.Path(path), []byte(text), 0o644, 0o755); err != nil {
		t.Fatal(err)
	}
}

func TestTheFileFollowsThePins(t *testing.T) {
	root := layout.Root(t.TempDir())
	cluster, old, next := svidtest.NewCA(t), svidtest.NewCA(t), svidtest.NewCA(t)
	put(t, root, layout.ClusterCAFile, cluster.PEM())

	for _, step := range []struct {
		name                     string
		offered, pinned, dropped certs
		file                     string
	}{
		{"the first root", certs{old.Root}, certs{old.Root}, nil, old.PEM()},
		{"the same again", certs{old.Root}, certs{old.Root}, nil, old.PEM()},
		{"a pinned root that is no longer offered stays", certs{next.Root}, certs{old.Root, next.Root}, nil, next.PEM() + old.PEM()},
		{"one that is no longer pinned goes", certs{next.Root}, certs{next.Root}, certs{old.Root}, next.PEM()},
	} {
		current, err := ReadTrust(root, layout.ClusterCAFile)
		if err != nil {
			t.Fatal(err)
		}
		trust, dropped := current.Pin(step.offered, step.pinned.Digests())
		if _, err := trust.Write(root); err != nil {
			t.Fatal(err)
		}
		if !slices.Equal(dropped.Digests(), step.dropped.Digests()) {
			t.Errorf("%s: dropped %v", step.name, dropped.Digests())
		}
		if file, _ := os.ReadFile(root.Path(layout.APIServerCAFile)); string(file) != cluster.PEM()+step.file {
			t.Errorf("%s: the file is\n%s", step.name, file)
		}
	}
	if file, _ := os.ReadFile(root.Path(layout.ClusterCAFile)); string(file) != cluster.PEM() {
		t.Error("ca.crt was changed")
	}
}

func TestAMissingOrEmptyClusterCAIsRefused(t *testing.T) {
	root := layout.Root(t.TempDir())
	for range 2 {
		if _, err := ReadTrust(root, layout.ClusterCAFile); !strings.Contains(hint.Of(err), "kubeadm init phase certs ca") {
			t.Errorf("got %v", err)
		}
		put(t, root, layout.ClusterCAFile, "")
	}
}

func TestOnlyAManifestThatNamesAnotherFileLacksOurs(t *testing.T) {
	root := layout.Root(t.TempDir())
	if ManifestLacksCAFile(root) {
		t.Error("with no API server yet")
	}
	for file, want := range map[string]bool{layout.ClusterCAFile: true, layout.APIServerCAFile: false} {
		put(t, root, layout.APIServerManifest, "    - --client-ca-file="+file+"\n")
		if ManifestLacksCAFile(root) != want {
			t.Errorf("with %s: want %v", file, want)
		}
	}
}

func TestAnAPIServerThatHasLostOurFolderNeedsARestart(t *testing.T) {
	folder := path.Dir(layout.APIServerCAFile)
	for source, want := range map[string]bool{folder: false, folder + "//deleted": true} {
		root := layout.Root(t.TempDir())
		put(t, root, layout.APIServerCAFile, svidtest.NewCA(t).PEM())
		processtest.Start(t, root, processtest.StaticPod(t, root, processtest.Process{
			Args: []string{"kube-apiserver", "--client-ca-file=" + layout.APIServerCAFile}, Age: time.Hour, Mounts: []string{source + " " + folder},
		}))
		lock := NewRestartLock(root, restart.Host{}, 0, nil)
		lock.released = true
		if need := NewAPIServer(lock).Probe(t.Context()); (need.Reason != "") != want {
			t.Errorf("with %s mounted: %+v", source, need)
		}
	}
}
