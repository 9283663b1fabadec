package prune

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
)

// scripted gives each of its answers once, and then fails.
type scripted struct {
	cloud.Provider
	answers []cloud.State
}

func (*scripted) Limits() cloud.Limits { return cloud.Limits{Batch: 10} }

func (s *scripted) Describe(_ context.Context, ids []cloud.ID) (map[cloud.ID]cloud.Instance, error) {
	if len(s.answers) == 0 {
		return nil, errors.New("503")
	}
	state := s.answers[0]
	s.answers = s.answers[1:]
	return map[cloud.ID]cloud.Instance{ids[0]: {State: state}}, nil
}

func TestAMissingInstanceGoesOnlyIfItStaysSoAndInTwoSteps(t *testing.T) {
	p, err := policy.Parse("policy", []byte(`{version: 1, cluster: {apiServer: "https://cp"},
pools: [{name: a, cloud: gcp, project: prod, region: us-east1, memberOf: instance-group/w, namePattern: "*"}]}`))
	if err != nil {
		t.Fatal(err)
	}
	const (
		id, year                         = "prod/us-east1-b/1", 365 * 24 * time.Hour
		stays, keepsPin, goes, unchecked = "stays", "keeps its pin", "goes", "is not checked"
	)
	unlisted, notFound := []cloud.State{cloud.Unlisted, cloud.Unlisted}, []cloud.State{cloud.NotFound, cloud.NotFound}
	for name, c := range map[string]struct {
		id string
		// pinned and missed are how long ago. If missed is zero, it never was.
		pinned, missed time.Duration
		answers        []cloud.State
		want           string
	}{
		"a new one":               {id, 0, 0, unlisted, stays},
		"one in no pool's region": {"prod/us-east10-b/1", year, 0, unlisted, stays},
		"an old one":              {id, year, 0, unlisted, keepsPin},
		"an hour later":           {id, year, time.Hour, unlisted, stays},
		"a year later":            {id, year, year, unlisted, goes},
		"one that is not found":   {id, 0, 0, notFound, keepsPin},
		"not found once":          {id, year, 0, []cloud.State{cloud.NotFound, cloud.Running}, stays},
		"unlisted once":           {id, year, 0, []cloud.State{cloud.Unlisted, cloud.Running}, stays},
		"not found, then a fault": {id, year, 0, notFound[:1], unchecked},
		"a terminated one":        {id, 0, 0, []cloud.State{cloud.Gone}, goes},
	} {
		synctest.Test(t, func(t *testing.T) {
			clouds := &instance.Clouds{Providers: map[string]func(cloud.Config) (cloud.Provider, error){
				cloud.GCP: func(cloud.Config) (cloud.Provider, error) { return &scripted{answers: c.answers}, nil },
			}}
			state, machine := registry.NewState(), identity.Machine{Kind: cloud.GCP, ID: c.id, HostKey: "aa"}
			pin := registry.Pin{Machine: machine, Time: time.Now().Add(-c.pinned)}
			if c.missed != 0 {
				pin.Missed = time.Now().Add(-c.missed)
			}
			state.Pins[machine.Instance()] = pin
			got := stays
			switch gone, err := Find(t.Context(), clouds, p, state, func(identity.Machine) bool { return true }, true); {
			case len(gone) > 0 && gone[0].keep != nil:
				got = keepsPin
			case len(gone) > 0:
				got = goes
			case err != nil:
				got = unchecked
			}
			if got != c.want {
				t.Errorf("%s %s, want: %s", name, got, c.want)
			}
		})
	}
}
