package join

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestAVMRetriesTemporaryFaults(t *testing.T) {
	const outage = time.Hour
	throttled := errors.New("the cloud's API is throttled")
	refusal := func(code string) error { return &attest.Refusal{Code: code} }
	for _, c := range []struct {
		err         error
		plain, wait time.Duration
	}{
		{throttled, cloudPatience, outage},
		{refusal(wire.CodeNameTaken), cloudPatience, cloudPatience},
		{refusal(wire.CodeNoPool), 0, outage},
		{refusal(wire.CodeNeedsApproval), 0, 0},
		{refusal(wire.CodeInstanceGone), 0, 0},
		{permanent{errors.New("the API server refuses")}, 0, 0},
		{fmt.Errorf("the host key: %w", fs.ErrPermission), 0, 0},
	} {
		for wait, want := range map[bool]time.Duration{false: c.plain, true: c.wait} {
			synctest.Test(t, func(t *testing.T) {
				j, start := &joining{host: host{out: io.Discard}, Options: Options{Wait: wait}, patience: cloudPatience}, time.Now()
				err := j.retry(t.Context(), func() error {
					if time.Since(start) < outage {
						return c.err
					}
					return nil
				})
				if took := time.Since(start); took < want || took > want+longestRetry || (err == nil) != (want == outage) {
					t.Errorf("%v, with wait %t: got %v after %s, want an end after %s", c.err, wait, err, took, want)
				}
			})
		}
	}
}

func TestMachinesThatWaitedTogetherComeBackApart(t *testing.T) {
	const machines = 200
	perSecond := map[time.Duration]int{}
	for range machines {
		synctest.Test(t, func(t *testing.T) {
			j, start := &joining{host: host{out: io.Discard}, Options: Options{Wait: true}}, time.Now()
			must(t, j.retry(t.Context(), func() error {
				if time.Since(start) < 10*time.Minute {
					return errors.New("connection refused")
				}
				return nil
			}))
			perSecond[time.Since(start).Truncate(time.Second)]++
		})
	}
	for second, n := range perSecond {
		if n > machines/3 {
			t.Errorf("%d came back at %s", n, second)
		}
	}
}

func TestAVMsKubeletIsTiedToNoAddress(t *testing.T) {
	granted := addresses("10.0.0.1 fd00::1")
	if got, err := chooseCloudNodeIP(nil, granted, addresses("10.0.0.1 fd00::1 172.17.0.1")); err != nil || len(got) > 0 {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := chooseCloudNodeIP(nil, granted, addresses("10.0.0.2")); !refuses(err, "none of its granted addresses") {
		t.Errorf("got %v", err)
	}
}

func TestTheNodeOfAnotherInstanceIsNotTaken(t *testing.T) {
	for _, c := range []struct{ has, granted, want string }{
		{"", "gce://p/z/a", ""},
		{"metal3://a", "", ""},
		{"azure:///subscriptions/s/resourceGroups/RG/a", "azure:///subscriptions/s/resourceGroups/rg/a", ""},
		{"aws:////i-1", "aws:///eu-west-1a/i-1", ""},
		{"aws:///eu-west-1a/i-2", "aws:///eu-west-1a/i-1", "has the provider ID"},
		{"gce://p/y/a", "gce://p/z/a", "has the provider ID"},
	} {
		var n node
		n.Spec.ProviderID = c.has
		if err := checkProviderID(n, c.granted); !refuses(err, c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestTheHostKeyOutlivesLeaveAndARollback(t *testing.T) {
	h := &host{root: layout.Root(t.TempDir())}
	for _, path := range []string{layout.HostKeyFile, layout.StateFile, layout.OwnerFile} {
		put(t, h, path, []byte("x"))
	}
	must(t, removeState(h.root))
	if !h.root.Has(layout.HostKeyFile) || h.root.Has(layout.StateFile) || h.root.Has(layout.OwnerFile) {
		t.Error("want the host key left, and nothing else")
	}
}

func TestACopyOfAControlPlaneHostIsRefused(t *testing.T) {
	j := &joining{host: host{root: layout.Root(t.TempDir())}, copyOf: "aws/a"}
	put(t, &j.host, layout.ClusterCAKeyFile, []byte("x"))
	if err := j.cleanCopiedDisk(t.Context()); !refuses(err, "a control-plane host") {
		t.Errorf("got %v", err)
	}
}
