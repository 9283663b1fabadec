package main

import (
	"bytes"
	"context"
	"os"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
	"github.com/spirelet/spirelet/internal/testkit/loadgen"
)

const (
	idleRun = "measure-idle"
	// Each round is a whole number of its settings' longest periods: SPIRE's reloads of all entries.
	shippedRound, releaseRound = time.Minute, 20 * time.Second
)

// settings are how a server and its agents run. A poll of 0 is the shipped one.
type settings struct {
	label       string
	config      []byte
	env         []string
	poll, round time.Duration
}

// ofRelease takes away what the first release lacked: the event cache, the options
// that `run` adds to SQLite's path, the lower GOGC and the slow poll.
func (s settings) ofRelease(root layout.Root) settings {
	config := regexp.MustCompile(`(?s)experimental \{.*?\}`).ReplaceAll(s.config, nil)
	config = bytes.Replace(config, []byte("${SPIRELET_DATABASE}"), []byte(root.Path(layout.ServerStateDir+"/spire/datastore.sqlite3")), 1)
	return settings{"the release's settings", config, append(slices.Clone(s.env), "GOGC=100"), lifetime.QuickPoll, releaseRound}
}

func serverIdleCPU(ctx context.Context) (result, error) {
	s, err := runAsTest[samples](ctx, idleRun)
	return result{name: "server_idle_cpu", unit: "cores", limit: 0.25, values: s.Values, baselines: s.Baselines}, err
}

// measureIdle restarts one server alternately with the shipped settings and the first release's.
func measureIdle(t *testing.T) (s samples) {
	ctx := t.Context()
	must(t, withFleet(ctx, largeFleet, nil, func(f fleet) error {
		agents, err := loadgen.AttestAgents(ctx, f.nodes)
		must(t, err)
		sync, path := f.startSync(t), f.Root.Path(layout.ServerConfigFile)
		config, err := os.ReadFile(path)
		must(t, err)
		shipped := settings{"the shipped settings", config, f.Env, 0, shippedRound}
		measure := func(with settings) (cores float64) {
			f.Stop()
			f.Env = with.env
			must(t, os.WriteFile(path, with.config, 0o600))
			must(t, f.Start(ctx))
			must(t, agents.Rest(ctx, with.poll, func() error {
				began, polls := time.Now(), agents.Polls()
				each, err := cpuDuring(append(f.processes(), sync), func() error { time.Sleep(with.round); return nil })
				for i := range each {
					each[i] /= time.Since(began).Seconds()
					cores += each[i]
				}
				progress("%s: %.3f cores for %.0f polls a second; SPIRE, its plugins and the sync: %.3f",
					with.label, cores, float64(agents.Polls()-polls)/time.Since(began).Seconds(), each)
				return err
			}))
			return cores
		}
		for range rounds {
			s.Baselines = append(s.Baselines, measure(shipped.ofRelease(f.Root)))
			s.Values = append(s.Values, measure(shipped))
		}
		return nil
	}))
	return s
}
