package azure

import (
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

const wholeGroup = "resource-group/cluster_nodes"

func TestAVMIsDescribedAsTheControllerManagerExpects(t *testing.T) {
	for name, test := range map[string]struct {
		layout          fake.Layout
		memberOf, place string
	}{
		"uniform":                   {fake.Uniform, "scale-set/Cluster_Nodes/Workers", "virtualMachineScaleSets/Workers/virtualMachines/1"},
		"uniform by resource group": {fake.Uniform, wholeGroup, "virtualMachineScaleSets/Workers/virtualMachines/1"},
		"flexible":                  {fake.Flexible, "scale-set/cluster_nodes/flexible", "virtualMachines/Web-1"},
		"standalone":                {fake.Standalone, wholeGroup, "virtualMachines/Web-1"},
	} {
		run(t, name, func(t *testing.T, b *bench) {
			b.admit(test.memberOf)
			id, want := b.cloud.LaunchAs(test.layout, cloudfake.Machine{Name: "Web-1", Addresses: addresses, Age: time.Hour})
			b.mustAttest(id)
			providerID := "azure:///subscriptions/" + want.Account + "/resourceGroups/cluster_nodes/providers/Microsoft.Compute/" + test.place
			for _, fault := range []cloudfake.Fault{cloudfake.NoFault, cloudfake.Paged} {
				b.cloud.SetFault(fault)
				if got, err := b.describe(id); err != nil || !reflect.DeepEqual(got, want) || got.Name != "web-1" || got.ProviderID != providerID {
					t.Errorf("got  %+v, %v\nwant %+v", got, err, want)
				}
			}
			for _, text := range []string{string(id), strings.ToUpper(string(id)), b.path(id), b.path(id)[1:], providerID} {
				if got, err := b.provider.ParseID(t.Context(), text); err != nil || got != id {
					t.Errorf("%s was read as %q, %v", text, got, err)
				}
			}
		})
	}
}

func TestAVMWithNoOSProfileIsNamedAfterItsResource(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.admit(wholeGroup)
		for layout, want := range map[fake.Layout]string{fake.Uniform: "workers-1", fake.Flexible: "flexible-1f0a"} {
			id, _ := b.cloud.LaunchAs(layout, cloudfake.Machine{Name: "Flexible_1f0a", Specialized: true})
			if got, err := b.describe(id); err != nil || got.Name != want {
				t.Errorf("got %q, %v; want %s", got.Name, err, want)
			}
		}
	})
}

func TestASignerCAFileWithoutEndIsRefused(t *testing.T) {
	_, err := New(cloud.Config{Settings: cloud.Settings{SignerCAFile: "/dev/zero"}, Client: &http.Client{}})
	wantFault(t, err, "not a plain file")
}

func TestAVMCannotNameAnotherVMsResourceID(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		outsider, _ := b.cloud.Launch(cloudfake.Machine{Name: "outsider", Outsider: true})
		peer, _ := b.cloud.Launch(cloudfake.Machine{Name: "peer"})
		b.mustAttest(b.id)
		b.mustAttest(peer)
		for _, id := range []cloud.ID{outsider, peer} {
			_, err := b.send(b.path(b.id), b.document(id).Sign())
			wantRefusal(t, err, wire.CodeBadEvidence, "is not the VM")
		}
	})
}

func TestAVMHasOneIDWhateverItSends(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.admit(wholeGroup)
		viaSet := strings.NewReplacer("/virtualMachines/", "/virtualMachineScaleSets/flexible/virtualMachines/")
		flexible, _ := b.cloud.LaunchAs(fake.Flexible, cloudfake.Machine{Name: "web"})
		for place, id := range map[string]cloud.ID{
			strings.ToUpper(b.path(b.id)):    b.id,
			b.path(b.id) + "00":              b.id,
			viaSet.Replace(b.path(flexible)): flexible,
		} {
			d := b.document(id)
			d.VMID, d.Subscription = strings.ToUpper(d.VMID), strings.ToUpper(d.Subscription)
			if got, err := b.send(place, d.Sign()); err != nil || got != id {
				t.Errorf("%s: got %q, %v; want %s", place, got, err, id)
			}
		}
		numbered, _ := b.cloud.LaunchAs(fake.Flexible, cloudfake.Machine{Name: "7"})
		b.mustAttest(numbered)
		_, err := b.send(viaSet.Replace(b.path(numbered)), b.document(numbered).Sign())
		wantRefusal(t, err, wire.CodeBadEvidence, "is not the VM")
	})
}

func TestAResourceOutsideEveryPoolIsRefusedBeforeAnyRequest(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		for own, other := range map[string]string{b.cloud.Scope().Account: otherUUID, "cluster_nodes": "cluster", "workers": "work"} {
			place := strings.Replace(b.path(b.id), own, other, 1)
			_, err := b.send(place, b.document(b.id).Sign())
			wantRefusal(t, err, wire.CodeNoPool, "no pool")
			_, err = b.provider.ParseID(t.Context(), place)
			wantRefusal(t, err, wire.CodeNoPool, "no pool")
			b.wantState(cloud.ID(strings.Replace(string(b.id), own, other, 1)), cloud.Unlisted)
		}
		_, err := b.send(b.path(b.id)+"/../1", b.document(b.id).Sign())
		wantRefusal(t, err, wire.CodeBadEvidence, "not the resource ID")
		if len(b.requests) > 0 {
			t.Errorf("requests were made: %v", b.requests)
		}
	})
}

func TestAVMBesideThePoolOrInAnotherRegionIsRefused(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		for _, layout := range []fake.Layout{fake.Standalone, fake.Flexible} {
			id, _ := b.cloud.LaunchAs(layout, cloudfake.Machine{Name: "outsider"})
			b.wantState(id, cloud.Running)
			_, err := b.attest(id)
			wantRefusal(t, err, wire.CodeNoPool, "no pool")
		}
		b.config.Scopes[0].Region = "eastus"
		b.restart()
		_, err := b.attest(b.id)
		wantRefusal(t, err, wire.CodeNoPool, "no pool")
	})
}

func TestAVMThatIsNotListedYetIsNotRefused(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.cloud.SetState(b.id, cloud.Unlisted)
		_, err := b.attest(b.id)
		wantFault(t, err, "not listed")
		b.cloud.SetState(b.id, cloud.Running)
		b.mustAttest(b.id)
	})
}

func TestDescribeFollowsAVMThroughItsLife(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.cloud.SetState(b.id, cloud.Stopped)
		b.wantState(b.id, cloud.Stopped)
		b.cloud.SetState(b.id, cloud.Running)
		b.cloud.SetAddresses(b.id, addresses[0].Next())
		if got, err := b.describe(b.id); err != nil || got.State != cloud.Running || len(got.Addresses) != 1 || got.Addresses[0] != addresses[0].Next() {
			t.Errorf("got %+v, %v", got, err)
		}
		b.spoilAt, b.spoil = vmURL, rewrite(strings.NewReplacer(`"Succeeded"`, `"Deleting"`).Replace)
		b.wantState(b.id, cloud.Stopped)
		b.cloud.SetState(b.id, cloud.Gone)
		b.wantState(b.id, cloud.NotFound)
	})
}

func TestAVMIsGoneOnceAnotherHasItsResourceID(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.admit(wholeGroup)
		old, _ := b.cloud.LaunchAs(fake.Standalone, cloudfake.Machine{Name: "web"})
		b.mustAttest(old)
		replacement, _ := b.cloud.LaunchAs(fake.Standalone, cloudfake.Machine{Name: "web"})
		b.mustAttest(replacement)
		b.wantState(old, cloud.NotFound)
		b.wantState(replacement, cloud.Running)
	})
}

func TestOnlyResourceManagersOwnAnswerMakesAVMGone(t *testing.T) {
	for name, spoil := range map[string]func(*http.Response){
		"a proxy's 404":        answer(http.StatusNotFound, "<html>Not found</html>"),
		"an unknown account":   answer(http.StatusNotFound, `{"error":{"code":"SubscriptionNotFound"}}`),
		"no rights":            answer(http.StatusForbidden, `{"error":{"code":"AuthorizationFailed"}}`),
		"a reply with no vmId": rewrite(strings.NewReplacer("vmId", "other").Replace),
	} {
		run(t, name, func(t *testing.T, b *bench) {
			b.spoilAt, b.spoil = vmURL, spoil
			_, err := b.describe(b.id)
			wantFault(t, err, "Resource Manager")
		})
	}
}

func TestThrottlingAndFailuresAreNeverARefusal(t *testing.T) {
	for want, fault := range map[string]cloudfake.Fault{"status 429": cloudfake.Throttled, "status 500": cloudfake.Failing} {
		run(t, want, func(t *testing.T, b *bench) {
			newcomer, _ := b.cloud.Launch(cloudfake.Machine{Name: "new"})
			b.mustAttest(b.id)
			b.cloud.SetFault(fault)
			b.mustAttest(b.id)
			_, err := b.attest(newcomer)
			wantFault(t, err, want)
			_, err = b.describe(b.id)
			wantFault(t, err, want)
			b.cloud.SetFault(cloudfake.NoFault)
			b.mustAttest(newcomer)
		})
	}
}

func TestAShortRetryAfterIsWaitedOut(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		start := time.Now()
		b.spoilAt, b.spoil = vmURL, func(r *http.Response) {
			r.StatusCode, b.spoil = http.StatusTooManyRequests, nil
			r.Header.Set("Retry-After", "3")
		}
		b.mustAttest(b.id)
		if waited := time.Since(start); waited != 3*time.Second {
			t.Errorf("waited %s", waited)
		}
	})
}

func TestAVMCostsOneReadHoweverOftenItAttests(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		for range 5 {
			b.mustAttest(b.id)
		}
		if b.count("/subscriptions/") != 1 || b.count(b.path(b.id)+"?") != 1 {
			t.Errorf("the requests were %v", b.requests)
		}
	})
}

func TestOneVMCannotSpendTheLookupsOfAll(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		document := b.document(b.id).Sign()
		for i, start := 1, time.Now(); time.Since(start) < time.Minute && i < 200; i++ {
			_, err := b.send(fmt.Sprint(b.path(b.id), i), document)
			wantFault(t, err, "not listed")
		}
		if n := b.count(vmURL); n > 25 {
			t.Errorf("%d lookups in a minute", n)
		}
	})
}

func TestAColdStartUsesAQuarterOfEachQuotaAtMost(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		done := make(chan struct{})
		var ids []cloud.ID
		for i := range 200 {
			id, _ := b.cloud.Launch(cloudfake.Machine{Name: fmt.Sprint("node-", i), Addresses: addresses})
			ids = append(ids, id)
		}
		go func() {
			defer close(done)
			for _, id := range slices.Backward(ids) {
				time.Sleep(b.provider.Limits().Interval)
				b.wantState(id, cloud.Running)
			}
		}()
		for _, id := range ids {
			b.mustAttest(id)
		}
		<-done
		for _, usage := range b.cloud.Usage() {
			quarter := int(usage.PerMinute / 4)
			for i := quarter; i < len(usage.Calls); i++ {
				if usage.Calls[i].Sub(usage.Calls[i-quarter]) < time.Minute {
					t.Fatalf("%s: more than %d calls in a minute", usage.API, quarter)
				}
			}
		}
	})
}
