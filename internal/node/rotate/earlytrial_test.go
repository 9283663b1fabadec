package rotate_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
)

// slowCheck makes each check take a second, and returns a function that lists the API servers asked so far.
func (w *world) slowCheck() (asked func() []string) {
	var servers []string
	w.checkTakes.Store(int64(time.Second))
	w.set(func() {
		w.answer = func(cluster state.State) error { servers = append(servers, cluster.APIServer); return nil }
	})
	return func() (copied []string) {
		w.set(func() { copied = slices.Clone(servers) })
		return copied
	}
}

func TestTheTrialRunsDuringTheCheckAndTheFileWaitsForBoth(t *testing.T) {
	running(t, func(w *world, first byRole) {
		asked := w.slowCheck()
		next := w.offerNew(client)
		if len(asked()) != 1 {
			t.Errorf("%d trials during the check, want 1", len(asked()))
		}
		w.wantOnDisk(client, first[client])
		w.pass(time.Second)
		w.wantOnDisk(client, next)
		if len(asked()) != 1 {
			t.Errorf("%d trials in all, want 1", len(asked()))
		}
	})
}

func TestAPassedTrialInstallsNothingAfterAFailedCheck(t *testing.T) {
	running(t, func(w *world, first byRole) {
		asked := w.slowCheck()
		w.set(func() { w.attestErr = errors.New("connection refused") })
		w.offerNew(client)
		w.pass(10 * time.Minute)
		w.wantOnDisk(client, first[client])
		if len(asked()) != 1 {
			t.Errorf("%d trials, want none for the check's retries", len(asked()))
		}
	})
}

func TestTheTrialIsRepeatedAfterALongCheck(t *testing.T) {
	running(t, func(w *world, first byRole) {
		w.checkTakes.Store(int64(time.Minute))
		w.offerNew(client)
		w.apiAnswers(kubeapi.ErrRefused)
		w.pass(time.Minute)
		w.wantOnDisk(client, first[client])
		w.wantProblem(status.CodeAPIRefused)
	})
}

func TestATrialAtTheOldAPIServerDoesNotCountForANewOne(t *testing.T) {
	running(t, func(w *world, _ byRole) {
		asked := w.slowCheck()
		w.set(func() { w.grant.APIServer = "https://lb:6443" })
		w.offerNew(client)
		w.pass(time.Second)
		// The old certificate tries the new API server, and then the new certificate does.
		if want := []string{"https://cp:6443", "https://lb:6443", "https://lb:6443"}; !slices.Equal(asked(), want) {
			t.Errorf("asked %q, want %q", asked(), want)
		}
	})
}
