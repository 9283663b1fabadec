package instance

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

var here, there = []netip.Addr{netip.MustParseAddr("10.0.0.1")}, []netip.Addr{netip.MustParseAddr("10.0.0.2")}

// api says the same of every instance.
type api struct {
	cloud.Provider
	mu     sync.Mutex
	answer cloud.Instance
	fault  func() error
	calls  []time.Time
}

func (*api) Limits() cloud.Limits { return cloud.Limits{Batch: 10, Interval: time.Second} }

func (a *api) Describe(_ context.Context, ids []cloud.ID) (map[cloud.ID]cloud.Instance, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.calls = append(a.calls, time.Now())
	if a.fault != nil {
		return nil, a.fault()
	}
	answers := map[cloud.ID]cloud.Instance{}
	for _, id := range ids {
		answers[id] = a.answer
	}
	return answers, nil
}

func simulate(t *testing.T, test func(*testing.T, *api, *Directory)) {
	synctest.Test(t, func(t *testing.T) {
		a := &api{answer: cloud.Instance{State: cloud.Running, Addresses: here}}
		test(t, a, newDirectory(a))
		time.Sleep(24 * time.Hour)
	})
}

func crowd(n int, call func(cloud.ID)) {
	var callers sync.WaitGroup
	for i := range n {
		callers.Go(func() { call(cloud.ID(fmt.Sprint(i))) })
	}
	callers.Wait()
}

func TestACrowdIsBatchedAndPaced(t *testing.T) {
	simulate(t, func(t *testing.T, a *api, d *Directory) {
		crowd(1000, func(id cloud.ID) {
			if i, err := d.Ask(t.Context(), id); err != nil || i.State != cloud.Running {
				t.Errorf("got %v, %v", i, err)
			}
		})
		if busiest := (cloudfake.Usage{Calls: a.calls}).BusiestMinute(); len(a.calls) > 101 || busiest > 60 {
			t.Errorf("%d calls, %d in one minute", len(a.calls), busiest)
		}
	})
}

func TestOneCallerCannotSpendTheQuota(t *testing.T) {
	simulate(t, func(t *testing.T, a *api, d *Directory) {
		for range 3600 {
			_, _ = d.Ask(t.Context(), "stranger")
			d.Recall(t.Context(), "stranger", here, there)
			time.Sleep(time.Second)
		}
		if len(a.calls) > 70 {
			t.Errorf("%d calls in an hour", len(a.calls))
		}
	})
}

func TestNewInstancesAndNewAddressesGoBeforeAFleetThatBoots(t *testing.T) {
	simulate(t, func(t *testing.T, a *api, d *Directory) {
		a.answer.Addresses = there
		began := time.Now()
		crowd(5000, func(id cloud.ID) { d.Recall(t.Context(), id, here, here) })
		d.Recall(t.Context(), "moved", here, here)
		if _, err := d.Ask(t.Context(), "new"); err != nil {
			t.Error(err)
		}
		if got := d.Recall(t.Context(), "moved", here, there); got == nil || !got.Current || !slices.Equal(got.Addresses, there) {
			t.Errorf("a node that moved is described as %+v", got)
		}
		if took := time.Since(began); took > 10*time.Second {
			t.Errorf("they waited %v", took)
		}
	})
}

func TestAKnownNodeRidesOnItsLastDescription(t *testing.T) {
	for _, fault := range []func() error{
		func() error { return &attest.Refusal{Code: "of-another-instance"} },
		func() error { panic("a malformed reply") },
	} {
		simulate(t, func(t *testing.T, a *api, d *Directory) {
			d.Recall(t.Context(), "known", here, here)
			a.fault = fault
			time.Sleep(time.Hour)
			if got := d.Recall(t.Context(), "known", here, here); got == nil || got.Current || got.State != cloud.Running {
				t.Errorf("got %+v", got)
			}
			_, err := d.Ask(t.Context(), "new")
			if _, refused := errors.AsType[*attest.Refusal](err); err == nil || refused {
				t.Errorf("a new instance got %v, want a fault", err)
			}
			crowd(1000, func(id cloud.ID) { _, _ = d.Ask(t.Context(), id) })
			if busiest := (cloudfake.Usage{Calls: a.calls}).BusiestMinute(); busiest > 10 {
				t.Errorf("a failing API got %d calls in a minute", busiest)
			}
		})
	}
}

func TestTheCloudsClientFollowsNoRedirect(t *testing.T) {
	server := httptest.NewServer(http.RedirectHandler("/elsewhere", http.StatusFound))
	defer server.Close()
	client, err := newClient("")
	if err != nil {
		t.Fatal(err)
	}
	response, err := client.Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusFound {
		t.Errorf("got %s", response.Status)
	}
}
