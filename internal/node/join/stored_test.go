package join

import (
	"errors"
	"os"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

func TestAJournalOfVersion1OpensWholeAndANewerOneIsNotCalledDamaged(t *testing.T) {
	root := promisetest.Sample(t, "v1/node")
	if j, err := readJournal(root); j == nil || string(j.Replaced) != "kubeadm's kubelet.conf" {
		t.Errorf("got %+v, %v", j, err)
	}
	must(t, os.WriteFile(root.Path(layout.JournalFile), []byte(`{"replaced": 0, "version": 2}`), 0o600))
	if _, err := readJournal(root); !errors.Is(err, versioned.ErrNewer) {
		t.Errorf("got %v", err)
	}
}
