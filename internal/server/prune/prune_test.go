package prune

import (
	"context"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
)

type listsNothing struct{ cloud.Provider }

func (listsNothing) Limits() cloud.Limits { return cloud.Limits{Batch: 10} }

func (listsNothing) Describe(context.Context, []cloud.ID) (map[cloud.ID]cloud.Instance, error) {
	return map[cloud.ID]cloud.Instance{}, nil
}

func TestAnUnlistedInstanceGoesInTwoSteps(t *testing.T) {
	p, err := policy.Parse("policy", []byte(`{version: 1, cluster: {apiServer: "https://cp"},
pools: [{name: a, cloud: gcp, project: prod, region: us-east1, memberOf: instance-group/w, namePattern: "*"}]}`))
	if err != nil {
		t.Fatal(err)
	}
	clouds := &instance.Clouds{Providers: map[string]func(cloud.Config) (cloud.Provider, error){
		cloud.GCP: func(cloud.Config) (cloud.Provider, error) { return listsNothing{}, nil },
	}}
	now := time.Now()
	lastYear := now.AddDate(-1, 0, 0)
	for name, c := range map[string]struct {
		id             string
		pinned, missed time.Time
		gone, keepsPin bool
	}{
		"a new one stays":               {"prod/us-east1-b/1", now, time.Time{}, false, false},
		"one in no pool's region stays": {"prod/us-east10-b/1", lastYear, time.Time{}, false, false},
		"an old one keeps its pin":      {"prod/us-east1-b/1", lastYear, time.Time{}, true, true},
		"for a while":                   {"prod/us-east1-b/1", lastYear, now, false, false},
		"and then loses it":             {"prod/us-east1-b/1", lastYear, lastYear, true, false},
	} {
		state, machine := registry.NewState(), identity.Machine{Kind: cloud.GCP, ID: c.id, HostKey: "aa"}
		state.Pins[machine.Instance()] = registry.Pin{Machine: machine, Time: c.pinned, Missed: c.missed}
		gone, err := Find(t.Context(), clouds, p, state, func(identity.Machine) bool { return true }, true)
		if err != nil || (len(gone) == 1) != c.gone || c.gone && (gone[0].keep != nil) != c.keepsPin {
			t.Errorf("%s: got %+v, %v", name, gone, err)
		}
	}
}
