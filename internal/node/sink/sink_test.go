package sink_test

import (
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAReaderNeverSeesABadPairThroughAThousandRewrites(t *testing.T) {
	root, ca := layout.Root(t.TempDir()), svidtest.NewCA(t)
	files := sink.New(root)
	put := func() {
		must(t, files.Put(layout.KubeletClientFile, ca.Node("node1", identity.KubeletClient, time.Hour).PEM()))
	}
	put()

	var done atomic.Bool
	var reader sync.WaitGroup
	seen := map[string]bool{}
	reader.Go(func() {
		for !done.Load() {
			data, err := os.ReadFile(root.Path(layout.KubeletClientFile))
			if err != nil {
				t.Error(err)
				return
			}
			pair, err := tls.X509KeyPair(data, data)
			if err != nil || len(pair.Certificate) != 2 {
				t.Errorf("a chain of %d, %v", len(pair.Certificate), err)
				return
			}
			seen[pair.Leaf.SerialNumber.String()] = true
		}
	})
	func() {
		defer reader.Wait()
		defer done.Store(true)
		for range 1000 {
			put()
		}
	}()
	if len(seen) < 10 {
		t.Errorf("the reader saw only %d versions, so it did not race the writer", len(seen))
	}
	if entries, _ := os.ReadDir(root.Path(layout.KubeletDir)); len(entries) != 1 {
		t.Errorf("the folder holds %v", entries)
	}
}

func TestTheLeftoversOfAKilledWriteAreRemoved(t *testing.T) {
	root := layout.Root(t.TempDir())
	dir := root.Path(layout.KubeletDir)
	must(t, os.MkdirAll(dir, 0o700))
	leftover, backup := filepath.Join(dir, ".client.pem8274619283"), filepath.Join(dir, ".client.pem.bak")
	must(t, errors.Join(os.WriteFile(leftover, nil, 0o600), os.WriteFile(backup, nil, 0o600)))

	must(t, sink.New(root).Put(layout.KubeletClientFile, []byte("new")))
	if _, err := os.Stat(leftover); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the leftover: %v", err)
	}
	if _, err := os.Stat(backup); err != nil {
		t.Errorf("someone else's file: %v", err)
	}
}

func TestAPlaceholderNeverReplacesAPairAndIsNotACredential(t *testing.T) {
	root := layout.Root(t.TempDir())
	must(t, sink.EnsurePlaceholder(root, identity.KubeletServing))
	path := root.Path(layout.KubeletServingFile)
	if _, err := tls.LoadX509KeyPair(path, path); err != nil {
		t.Errorf("the kubelet could not load it: %v", err)
	}
	if _, err := sink.Read(root, identity.KubeletServing); !errors.Is(err, sink.ErrPlaceholder) {
		t.Errorf("Read: %v", err)
	}

	expired := svidtest.NewCA(t).Node("node1", identity.KubeletServing, -time.Hour)
	must(t, sink.New(root).Put(layout.KubeletServingFile, expired.PEM()))
	must(t, sink.EnsurePlaceholder(root, identity.KubeletServing))
	if got, err := sink.Read(root, identity.KubeletServing); err != nil || !got.Leaf().Equal(expired.Leaf()) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestAFileThatHoldsAnotherRoleIsNotACredential(t *testing.T) {
	root := layout.Root(t.TempDir())
	must(t, sink.New(root).Put(layout.KubeProxyClientFile, svidtest.NewCA(t).Node("node1", identity.KubeletClient, time.Hour).PEM()))
	if got, err := sink.Read(root, identity.KubeProxy); err == nil {
		t.Errorf("read %s as kube-proxy's", got)
	}
}
