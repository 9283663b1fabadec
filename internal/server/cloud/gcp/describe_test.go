package gcp

import (
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"path"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

func isMember(instance cloud.Instance) bool {
	return slices.Contains(instance.Groups, "instance-group/workers")
}

func TestInstanceIsDescribedAsItsControllerManagerExpects(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, launched := w.launch("workers-x7k2")
		want := cloud.Instance{
			State: cloud.Running, Account: "example-project", Region: "europe-west1", Name: "workers-x7k2",
			ProviderID: "gce://" + path.Dir(string(id)) + "/workers-x7k2",
			Addresses:  []netip.Addr{netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("fd20::5")},
			Created:    time.Now().UTC(),
			Imaged:     time.Now().UTC(),
			Groups:     []string{"instance-group/workers", "service-account/nodes@example-project.iam.gserviceaccount.com"},
		}
		if got := w.describe(id)[id]; !reflect.DeepEqual(got, want) || !reflect.DeepEqual(launched, want) {
			t.Errorf("got %+v\nlaunched %+v\nwant %+v", got, launched, want)
		}
		w.edits[listEndpoint] = replace(`"ipv6Address":"fd20::5"`, `"ipv6AccessConfigs":[{"externalIpv6":"2001:db8::5"}]`)
		if got := fmt.Sprint(w.describe(id)[id].Addresses); got != "[10.0.0.5 2001:db8::5]" {
			t.Errorf("with external IPv6, the addresses are %s", got)
		}
	})
}

func TestOnlyALiveStatusIsRunningAndNoneIsGone(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		for status, want := range map[string]cloud.State{
			"PROVISIONING": cloud.Running, "STAGING": cloud.Running, "STOPPING": cloud.Stopped,
			"SUSPENDED": cloud.Stopped, "REPAIRING": cloud.Stopped, "TERMINATED": cloud.Stopped, "NOT_YET_INVENTED": cloud.Stopped,
		} {
			w.edits[listEndpoint] = replace("RUNNING", status)
			w.wantState(id, want)
		}
	})
}

func TestCreatedByMetadataMakesNoMember(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		_, _ = w.launch("member")
		id, want := w.Launch(cloudfake.Machine{Name: "workers-fake", Outsider: true})
		if got := w.describe(id)[id]; isMember(got) || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestReusedNameIsAnotherMachine(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		old, was := w.launch("a")
		check(t, w.attest(old))
		w.wantState(old, cloud.Running)
		w.SetState(old, cloud.Gone)
		successor, is := w.Launch(cloudfake.Machine{Name: "a", Outsider: true})
		if was.ProviderID != is.ProviderID {
			t.Fatalf("%s does not replace %s", is.ProviderID, was.ProviderID)
		}
		if got := w.describe(successor)[successor]; got.State != cloud.Running || isMember(got) {
			t.Errorf("the successor is %+v", got)
		}
		w.wantState(old, cloud.NotFound)

		impostor := fmt.Sprintf(`{"id":%q,"name":"a","status":"RUNNING","creationTimestamp":"2000-01-01T00:00:00Z"}`, path.Base(string(successor)))
		w.edits[listEndpoint] = answer(http.StatusOK, `{"items":[`+impostor+`]}`)
		w.wantState(old, cloud.NotFound)
		w.edits[path.Base(string(old))] = answer(http.StatusOK, impostor)
		wantFault(t, w.describeError(old), "described the instance")
	})
}

func TestInstanceNotListedYetIsNotGone(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		member, _ := w.launch("a")
		w.SetState(member, cloud.Unlisted)
		w.wantState(member, cloud.Unlisted)

		// No group knows this one. Only its proof shows that it exists.
		single, _ := w.Launch(cloudfake.Machine{Name: "b", Outsider: true})
		w.SetState(single, cloud.Unlisted)
		check(t, w.attest(single))
		w.wantState(single, cloud.Unlisted)
		time.Sleep(listingDelay)
		w.wantState(single, cloud.NotFound)
	})
}

func TestOnlyTheAPIsOwnNotFoundMeansGone(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.Launch(cloudfake.Machine{Outsider: true})
		w.edits[listEndpoint] = answer(http.StatusOK, `{}`)
		w.wantState(id, cloud.Running)
		w.edits[path.Base(string(id))] = answer(http.StatusNotFound, `<html>no such route</html>`)
		wantFault(t, w.describeError(id), "404")
		w.edits[listEndpoint] = answer(http.StatusNotFound, `{"error":{"errors":[{"reason":"notFound","message":"no such project"}]}}`)
		wantFault(t, w.describeError(id), "no such project")
	})
}

func TestMemberThatItsGroupIsStillCreatingIsNoOutsider(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		w.edits[membersEndpoint] = replace(path.Base(string(id)), "")
		w.wantState(id, cloud.Unlisted)
	})
}

func TestMembershipIsCachedBrieflyAndItsAbsenceNever(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		first, _ := w.launch("a")
		w.describe(first)
		second, _ := w.launch("b")
		if !isMember(w.describe(second)[second]) {
			t.Error("a new member was judged by an old list")
		}
		w.edits[membersEndpoint] = answer(http.StatusOK, `{}`)
		if !isMember(w.describe(first)[first]) || w.count(membersEndpoint) != 2 {
			t.Errorf("the group was listed %d times, want 2", w.count(membersEndpoint))
		}
		time.Sleep(groupLifetime)
		if isMember(w.describe(first)[first]) {
			t.Error("an abandoned instance is still a member")
		}
	})
}

func TestZonalGroupCountsUnlessARegionalOneHasItsName(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.Launch(cloudfake.Machine{Outsider: true})
		const group = "/instanceGroupManagers/workers" + membersEndpoint
		w.edits["/zones/"+strings.Split(string(id), "/")[1]+group] = answer(http.StatusOK, `{"managedInstances":[{"id":"`+path.Base(string(id))+`"}]}`)
		if isMember(w.describe(id)[id]) {
			t.Error("a zonal group posed as the regional one")
		}
		w.edits["/regions/europe-west1"+group] = answer(http.StatusNotFound, `{"error":{"errors":[{"reason":"notFound"}]}}`)
		wantFault(t, w.describeError(id), "404")
		time.Sleep(cloud.AbsenceDelay)
		if !isMember(w.describe(id)[id]) {
			t.Error("a zonal group's member is none")
		}
	})
}

func TestOneNotFoundForAGroupPutsNoMemberOut(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		for range 2 {
			clear(w.edits)
			if !isMember(w.describe(id)[id]) {
				t.Error("it is no member")
			}
			time.Sleep(groupLifetime)
			w.edits[membersEndpoint] = answer(http.StatusNotFound, `{"error":{"errors":[{"reason":"notFound"}]}}`)
			wantFault(t, w.describeError(id), "404")
		}
	})
}

func TestOnlyTheInstancesOwnBootDiskSaysWhenItWasImaged(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, _ := w.launch("a")
		time.Sleep(time.Hour)
		w.Recreate(id, fake.Recreation{})
		if got := w.describe(id)[id]; !got.Imaged.Equal(time.Now()) || got.DiskHidden {
			t.Errorf("got %+v", got)
		}
		for old, with := range map[string]string{`"boot":true`: `"boot":false`, "example-project/zones": "another/zones", `disks/a"`: `disks/a\") OR (name = \"a"`} {
			w.edits[listEndpoint] = replace(old, with)
			if got := w.describe(id)[id]; !got.Imaged.IsZero() {
				t.Errorf("with %s: got %+v", with, got)
			}
		}
		clear(w.edits)
		w.edits[disksEndpoint] = answer(http.StatusForbidden, `{"error":{"errors":[{"reason":"rateLimitExceeded"}]}}`)
		wantFault(t, w.describeError(id), "rateLimitExceeded")
		clear(w.edits)
		w.ForbidDisks()
		if got := w.describe(id)[id]; got.State != cloud.Running || !got.Imaged.IsZero() || !got.DiskHidden {
			t.Errorf("without the permission: got %+v", got)
		}
	})
}

func (w *world) launchMany(n int) map[cloud.ID]cloud.Instance {
	fleet := map[cloud.ID]cloud.Instance{}
	for i := range n {
		id, instance := w.launch(fmt.Sprint("workers-", i))
		fleet[id] = instance
	}
	return fleet
}

func TestBatchCostsARequestAZoneAndPagesAreFollowed(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		fleet := w.launchMany(w.provider.Limits().Batch)
		for _, fault := range []cloudfake.Fault{cloudfake.NoFault, cloudfake.Paged} {
			w.restart()
			w.SetFault(fault)
			if got := w.describe(slices.Collect(maps.Keys(fleet))...); !reflect.DeepEqual(got, fleet) {
				t.Errorf("fault %d: the %d instances described differ from the fleet", fault, len(got))
			}
			if fault == cloudfake.NoFault && len(w.requests) != 8 {
				t.Errorf("%d requests, want one for a token, one for the group and two for each zone", len(w.requests))
			}
		}
		if gets := w.count("") - w.count(listEndpoint) - w.count(membersEndpoint) - w.count(tokenEndpoint) - w.count(disksEndpoint); gets != 0 {
			t.Errorf("%d instances were asked for singly", gets)
		}
		w.edits[listEndpoint] = answer(http.StatusOK, `{"nextPageToken":"again"}`)
		for id := range fleet {
			wantFault(t, w.describeError(id), "do not end")
			break
		}
	})
}

func TestDeletedFleetTakesAQuarterOfTheQuotaAtMost(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		ids := slices.Collect(maps.Keys(w.launchMany(1000)))
		for _, id := range ids {
			w.SetState(id, cloud.Gone)
		}
		for batch := range slices.Chunk(ids, w.provider.Limits().Batch) {
			if got := len(w.describe(batch...)); got != len(batch) {
				t.Errorf("%d of %d were described", got, len(batch))
			}
		}
		for _, usage := range w.Usage() {
			for quarter, i := int(usage.PerMinute/4), 0; i+quarter < len(usage.Calls); i++ {
				if span := usage.Calls[i+quarter].Sub(usage.Calls[i]); span < time.Minute {
					t.Fatalf("%s: %d calls in %s", usage.API, quarter+1, span)
				}
			}
		}
	})
}

func TestOperatorNamesAnInstanceByNumberOrProviderID(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		id, instance := w.launch("a")
		for text, want := range map[string]cloud.ID{
			string(id):                     id,
			instance.ProviderID:            id,
			path.Dir(string(id)) + "/a":    id,
			"example.com:old/us-east1-b/7": "example.com_old/us-east1-b/7",
			"example.com_old/us-east1-b/7": "example.com_old/us-east1-b/7",
		} {
			if got, err := w.provider.ParseID(t.Context(), text); got != want {
				t.Errorf("%s: got %q and %v, want %s", text, got, err, want)
			}
		}
		for text, want := range map[string]string{
			"a":                            "PROJECT/ZONE/NAME",
			string(id) + "/../x":           "PROJECT/ZONE/NAME",
			path.Dir(string(id)) + "/b":    "was not found",
			"another-project/us-east1-b/a": "no pool",
		} {
			_, err := w.provider.ParseID(t.Context(), text)
			wantText(t, err, want)
		}
	})
}
