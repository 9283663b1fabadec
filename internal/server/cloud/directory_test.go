package cloud_test

import (
	"context"
	"errors"
	"fmt"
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

func simulate(t *testing.T, test func(*testing.T, *api, *cloud.Directory)) {
	synctest.Test(t, func(t *testing.T) {
		a := &api{answer: cloud.Instance{State: cloud.Running, Addresses: here}}
		test(t, a, cloud.NewDirectory(a))
		time.Sleep(24 * time.Hour)
	})
}

func concurrently(n int, call func(cloud.ID)) {
	var callers sync.WaitGroup
	for i := range n {
		callers.Go(func() { call(cloud.ID(fmt.Sprint(i))) })
	}
	callers.Wait()
}

func TestManyLookupsAreBatchedAndPaced(t *testing.T) {
	simulate(t, func(t *testing.T, a *api, d *cloud.Directory) {
		concurrently(1000, func(id cloud.ID) {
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
	simulate(t, func(t *testing.T, a *api, d *cloud.Directory) {
		for range 3600 {
			_, _ = d.Ask(t.Context(), "unenrolled")
			d.Recall(t.Context(), "unenrolled", here, there)
			time.Sleep(time.Second)
		}
		if len(a.calls) > 70 {
			t.Errorf("%d calls in an hour", len(a.calls))
		}
	})
}

func TestNewInstancesAndNewAddressesGoBeforeAFleetThatBoots(t *testing.T) {
	simulate(t, func(t *testing.T, a *api, d *cloud.Directory) {
		a.answer.Addresses = there
		began := time.Now()
		concurrently(5000, func(id cloud.ID) { d.Recall(t.Context(), id, here, here) })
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

func TestAKnownNodeKeepsItsLastDescriptionWhileTheAPIFails(t *testing.T) {
	for _, fault := range []func() error{
		func() error { return &attest.Refusal{Code: "of-another-instance"} },
		func() error { panic("a malformed reply") },
	} {
		simulate(t, func(t *testing.T, a *api, d *cloud.Directory) {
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
			concurrently(1000, func(id cloud.ID) { _, _ = d.Ask(t.Context(), id) })
			if busiest := (cloudfake.Usage{Calls: a.calls}).BusiestMinute(); busiest > 10 {
				t.Errorf("a failing API got %d calls in a minute", busiest)
			}
		})
	}
}

// partlyForbidden cannot describe the instance "a".
type partlyForbidden struct{ cloud.Provider }

func (partlyForbidden) Limits() cloud.Limits {
	return cloud.Limits{Batch: 1, Interval: time.Millisecond}
}

func (partlyForbidden) Describe(_ context.Context, ids []cloud.ID) (map[cloud.ID]cloud.Instance, error) {
	if ids[0] == "a" {
		return nil, errors.New("403")
	}
	return map[cloud.ID]cloud.Instance{ids[0]: {State: cloud.Gone}}, nil
}

func TestOneUnreachableInstanceHidesNoOther(t *testing.T) {
	got, err := cloud.NewDirectory(partlyForbidden{}).AskAll(t.Context(), []cloud.ID{"a", "b", "c"}, true)
	if _, answered := got["a"]; answered || len(got) != 2 || err == nil {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestAnInstanceIsAbsentOnlyOnceItStaysMissing(t *testing.T) {
	for _, missing := range []cloud.State{cloud.Unlisted, cloud.NotFound} {
		simulate(t, func(t *testing.T, a *api, d *cloud.Directory) {
			// The second time shows that a sighting starts the count again.
			for range 2 {
				a.answer.State = missing
				began := time.Now()
				for ; time.Since(began) < time.Hour; time.Sleep(time.Second) {
					if i, _ := d.Ask(t.Context(), "a"); i.Absent {
						break
					}
				}
				if took := time.Since(began); took < cloud.AbsenceDelay || took > cloud.AbsenceDelay+2*time.Second {
					t.Errorf("state %d: absent after %v", missing, took)
				}
				a.answer.State = cloud.Running
				time.Sleep(time.Minute)
				if i, err := d.Ask(t.Context(), "a"); err != nil || i.Absent {
					t.Errorf("got %+v, %v", i, err)
				}
				time.Sleep(time.Minute)
			}
		})
	}
}
