package initcluster

import (
	"errors"
	"os"
	"reflect"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestAJournalOfVersion1OpensWholeAndANewerOneIsNotCalledDamaged(t *testing.T) {
	root := promisetest.Sample(t, "v1/first-host")
	got, err := readJournal(root)
	want := journal{1, running, []string{layout.AdminKubeconfig}, true, fixedSettings{
		got.Cluster.CA, layout.ClusterCAFile, "cp1", "10.0.1.2", 6443, "cp.example:6443", "10.96.0.0/12", "cluster.local", []string{"api.example"},
	}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	if err := os.WriteFile(root.Path(journalFile), []byte(`{"stage": 0, "version": 2}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := readJournal(root); !errors.Is(err, versioned.ErrNewer) {
		t.Errorf("got %v", err)
	}
}
