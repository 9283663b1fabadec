package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/verify/instance"
)

const (
	fleetSize = 5000
	// newcomers of the fleet first enrol at noon, all at once.
	newcomers = 200
	// attestEvery is half of the default agent_ttl.
	attestEvery = 30 * time.Minute
	// A day's signatures would take ten minutes. Every proof is verified in the
	// power cut if that costs a call, and for a newcomer; of the rest, one in sampleEvery.
	sampleEvery = 200

	dayCommand = "cloud-day"
	fakeURL    = "https://cloud.invalid"
)

// load is one API's busiest minute.
type load struct {
	API, Source  string
	Calls, Quota float64
}

// cloudAPICalls simulates a day on each cloud. Nothing in it is timed, so it needs one round.
func cloudAPICalls(ctx context.Context) (result, error) {
	self, err := os.Executable()
	if err != nil {
		return result{}, err
	}
	kinds := cloud.Kinds()
	loads, faults := make([][]load, len(kinds)), make([]error, len(kinds))
	progress("simulating a day on each cloud, about three minutes")
	var days sync.WaitGroup
	for i, kind := range kinds {
		days.Go(func() {
			day := exec.CommandContext(ctx, "nice", "-n", "19", self, dayCommand, kind)
			day.Env, day.Stderr = []string{"GOGC=400"}, os.Stderr // and no real credentials
			output, err := day.Output()
			if err == nil {
				err = json.NewDecoder(bytes.NewReader(output)).Decode(&loads[i])
			}
			if err != nil {
				faults[i] = fmt.Errorf("simulating a day on %s: %w\n%s", kind, err, output)
			}
		})
	}
	days.Wait()
	if err := errors.Join(faults...); err != nil {
		return result{}, err
	}
	nearest := load{Quota: 1}
	for i, kind := range kinds {
		for _, l := range loads[i] {
			progress("%s: %s: %.0f of %.0f calls a minute, %.3f (%s)", kind, l.API, l.Calls, l.Quota, l.Calls/l.Quota, l.Source)
			if l.Calls/l.Quota > nearest.Calls/nearest.Quota {
				nearest = l
			}
		}
	}
	return result{name: "cloud_api_calls", unit: "/min", values: []float64{nearest.Calls}, baselines: []float64{nearest.Quota}, limit: 0.25}, nil
}

// cloudDayCommand runs as a test in a process of its own, because only a test can have simulated time.
func cloudDayCommand() *cobra.Command {
	return &cobra.Command{
		Use:       dayCommand + " KIND",
		Short:     "Print the load of one simulated day on a cloud's APIs",
		ValidArgs: cloud.Kinds(),
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		Run: func(_ *cobra.Command, args []string) {
			day := func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { must(t, json.NewEncoder(os.Stdout).Encode(simulateDay(t, args[0]))) })
			}
			testing.Main(func(_, _ string) (bool, error) { return true, nil }, []testing.InternalTest{{Name: dayCommand, F: day}}, nil, nil)
		},
	}
}

func must(t *testing.T, err error) {
	if t.Helper(); err != nil {
		t.Fatal(err)
	}
}

// inProcess opens no socket.
type inProcess struct{ api http.Handler }

func (p inProcess) RoundTrip(r *http.Request) (*http.Response, error) {
	if !strings.HasPrefix(r.URL.String(), fakeURL) {
		return nil, fmt.Errorf("%s is not the fake cloud", r.URL)
	}
	recorder := httptest.NewRecorder()
	p.api.ServeHTTP(recorder, r.Clone(r.Context()))
	response := recorder.Result()
	response.Request = r
	return response, nil
}

// simulateDay begins as a power cut ends: the server's cache is empty, and every node boots.
func simulateDay(t *testing.T, kind string) (loads []load) {
	sim := simulations[kind]
	fake := sim.newFake()
	settings, env, err := fake.Access(fakeURL, t.TempDir())
	must(t, err)
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		must(t, os.Setenv(name, value))
	}
	config := cloud.Config{Settings: settings, Scopes: []cloud.Scope{fake.Scope()}, Client: &http.Client{Transport: inProcess{fake.API()}}}
	provider, err := sim.newProvider(config)
	must(t, err)
	server := instance.NewCloud(provider, config)
	verifier := instance.Verifier{Kind: kind, Cloud: func(string, cloud.Config) (*instance.Cloud, error) { return server, nil }}

	began := time.Now()
	var fleet sync.WaitGroup
	for n := range fleetSize {
		fleet.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(n))) // jitter, seeded so that runs agree
			machine := cloudfake.Machine{Name: fmt.Sprint("node-", n), Addresses: []netip.Addr{netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)})}}
			if n < newcomers {
				time.Sleep(12 * time.Hour)
			} else {
				machine.Age = 30 * 24 * time.Hour
			}
			node := newSimulatedNode(fake, machine, verifier)
			if n < newcomers {
				must(t, node.enrol(t.Context(), server))
			} else if rememberer, ok := provider.(cloud.Rememberer); ok {
				rememberer.Remember(node.id)
			}
			// A boot attests twice: for the agent, and for the rotation check.
			for round := 0; time.Since(began) < 24*time.Hour; round++ {
				if round < 2 && provider.Limits().ProofInterval > 0 || random.IntN(sampleEvery) == 0 {
					must(t, node.prove(t.Context()))
				}
				if d := server.Recall(t.Context(), node.id, machine.Addresses, machine.Addresses); d != nil && d.State != cloud.Running {
					t.Errorf("%s is described as %+v", node.id, d)
				}
				if round > 0 {
					time.Sleep(attestEvery*9/10 + time.Duration(random.Int64N(int64(attestEvery/5))))
				}
			}
			if server.Recall(t.Context(), node.id, machine.Addresses, machine.Addresses) == nil {
				t.Errorf("%s was not looked up all day", node.id)
			}
		})
	}
	fleet.Wait()
	for _, usage := range fake.Usage() {
		loads = append(loads, load{usage.API, usage.Source, float64(usage.BusiestMinute()), usage.PerMinute})
	}
	must(t, server.Err())
	time.Sleep(6 * time.Hour) // the directory's queue must be empty before simulated time may end
	return loads
}
