package clustersync

import (
	"context"
	"errors"
	"hash/maphash"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Reading SPIRE costs its CPU. So each pause is a multiple of the time that the last such read took.
const (
	restingFactor = 200
	changedFactor = 20
	troubleFactor = 5

	shortestRest = 10 * time.Second
	longestRest  = 10 * time.Minute
	// longestWait is for a survey that is due because something has changed.
	longestWait = time.Minute
)

var errNoPolicy = errors.New("neither the policy nor its last good copy can be read; see `spirelet-server policy check`")

// survey is what SPIRE and the policy say of every name. It is shared: do not change it.
type survey struct {
	members map[string]fleet.Member
	policy  *policy.Policy
	// list is from before members was read.
	list denylist.List
}

// surveyor keeps the survey current.
type surveyor struct {
	current atomic.Pointer[survey]
	failure atomic.Pointer[error]
	// changed gets a value when current has.
	changed chan struct{}

	seed     maphash.Seed
	nodes    uint64
	read     time.Time
	took     time.Duration
	troubled map[identity.Machine]registry.Standing
	// recovered is set if a machine has been admitted again. Only a survey finds its new agent.
	recovered bool
	// troubleDue is when to read troubled again.
	troubleDue time.Time
}

func newSurveyor() *surveyor {
	return &surveyor{changed: make(chan struct{}, 1), seed: maphash.MakeSeed()}
}

func (t *term) keepSurvey(ctx context.Context, _ *cluster.Client) (err error) {
	s := t.surveyor
	defer func() { s.failure.Store(&err) }()
	old, p, list, nodes := s.current.Load(), t.policy.Current(), t.list.current(), s.digest(t.nodes.All())
	if p.Hash == (policy.Policy{}).Hash {
		return errNoPolicy
	}
	pause := min(max(restingFactor*s.took, shortestRest), longestRest)
	if old == nil || old.policy.Hash != p.Hash || old.list.Serial != list.Serial || nodes != s.nodes || s.recovered {
		pause = min(changedFactor*s.took, longestWait)
	}
	if time.Since(s.read) < pause {
		return s.followTrouble(ctx, t.registry)
	}
	began := time.Now()
	members, err := fleet.ReadMembers(ctx, t.registry, p)
	if err != nil {
		return err
	}
	s.nodes, s.read, s.took = nodes, time.Now(), time.Since(began)
	s.recovered, s.troubled = false, map[identity.Machine]registry.Standing{}
	for _, m := range members {
		if m.Standing.Troubled() {
			s.troubled[m.Machine.Instance()] = m.Standing
		}
	}
	limitMemory(len(members))
	s.publish(&survey{members, p, list})
	return nil
}

// digest changes when a Node comes or goes, starts to report, or stops. SPIRE's data has then probably changed too.
func (s *surveyor) digest(nodes map[string]*cluster.NodeView) (sum uint64) {
	for name, node := range nodes {
		sum += maphash.Comparable(s.seed, struct {
			name            string
			reports, silent bool
		}{name, node.Release != "", node.Readiness == cluster.Unreachable})
	}
	return sum
}

// followTrouble brings refusals and boot verdicts up to date between two surveys, at little cost.
func (s *surveyor) followTrouble(ctx context.Context, r *registry.Registry) error {
	began := time.Now()
	if began.Before(s.troubleDue) {
		return nil
	}
	troubled, err := r.TroubledStandings(ctx)
	if err != nil {
		return err
	}
	s.troubleDue = time.Now().Add(min(troubleFactor*time.Since(began), shortestRest))
	if maps.Equal(troubled, s.troubled) {
		return nil
	}
	news := maps.Clone(troubled)
	var recovered []identity.Machine
	for machine := range s.troubled {
		if _, still := troubled[machine]; !still {
			recovered = append(recovered, machine)
		}
	}
	for batch := range slices.Chunk(recovered, 100) {
		standings, err := r.Standings(ctx, batch...)
		if err != nil {
			return err
		}
		maps.Copy(news, standings)
	}
	next := *s.current.Load()
	next.members = maps.Clone(next.members)
	for name, m := range next.members {
		if standing, ok := news[m.Machine.Instance()]; ok {
			m.SetStanding(standing)
			next.members[name] = m
		}
	}
	s.troubled, s.recovered = troubled, s.recovered || len(recovered) > 0
	s.publish(&next)
	return nil
}

func (s *surveyor) publish(next *survey) {
	s.current.Store(next)
	notify(s.changed)
}

// err returns why the survey may be out of date.
func (s *surveyor) err() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// outdated returns the names that have had a denial since the survey. Each may be another machine's by now.
func (s *survey) outdated(now denylist.List) map[string]bool {
	if now.Serial == s.list.Serial {
		return nil
	}
	type denied struct{ node, enrolment string }
	names, known := map[string]bool{}, map[denied]bool{}
	for _, e := range s.list.Entries {
		known[denied{e.Node, e.Enrolment}] = true
	}
	for _, e := range now.Entries {
		if !known[denied{e.Node, e.Enrolment}] {
			names[e.Node] = true
		}
	}
	return names
}
