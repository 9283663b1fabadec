package rotate_test

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

var (
	schedules = flag.Int("schedules", 40, "run the schedules with the seeds from 1 to this")
	onlySeed  = flag.Int("seed", 0, "run only the schedule with this seed, and print all that happens")
	share     = flag.String("share", "", "as a worker, run the seeds FIRST,STEP,LAST")
)

// Every schedule has at least this many rotations of the kubelet's client certificate, and faults.
const (
	leastRotations = 20
	leastFaults    = 5
)

// The schedules run in workers, because a full disk is a limit on a whole process.
func TestTheGuaranteesHoldUnderSeededSchedules(t *testing.T) {
	if *share != "" {
		runShare(t)
		return
	}
	first, last := 1, *schedules
	if *onlySeed != 0 {
		first, last = *onlySeed, *onlySeed
	}
	count := min(runtime.GOMAXPROCS(0), last-first+1)
	var workers sync.WaitGroup
	for i := range count {
		worker := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", fmt.Sprint("-seed=", *onlySeed), fmt.Sprintf("-share=%d,%d,%d", first+i, count, last))
		worker.Env = append(os.Environ(), "GOMAXPROCS=1", "GOGC=800")
		if unix.Access("/dev/shm", unix.W_OK) == nil {
			worker.Env = append(worker.Env, "TMPDIR=/dev/shm") // fsync would take most of the time
		}
		worker.Stdout, worker.SysProcAttr = t.Output(), &unix.SysProcAttr{Pdeathsig: unix.SIGKILL}
		worker.Stderr = worker.Stdout
		workers.Go(func() {
			if err := worker.Run(); err != nil {
				t.Errorf("%v; run a failed schedule again with: make simulate SEED=N", err)
			}
		})
	}
	workers.Wait()
}

func runShare(t *testing.T) {
	var first, step, last int
	if _, err := fmt.Sscanf(*share, "%d,%d,%d", &first, &step, &last); err != nil {
		t.Fatal(err)
	}
	var ran, failed, rotations, faults int
	for seed := first; seed <= last; seed += step {
		passed := t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := newSimulation(t, seed)
				defer s.end()
				s.run()
				rotations, faults = rotations+s.rotations, faults+s.faults
			})
		})
		if ran++; !passed {
			failed++
			fmt.Println("failed: seed", seed) // the reason comes only at the end
		}
		if ran%500 == 0 || seed+step > last {
			fmt.Printf("%d schedules, %d failed: %d rotations, %d faults\n", ran, failed, rotations, faults)
		}
	}
}

// run plays episodes of overlapping faults. Most are followed by a wait for the
// recovery, and some rotations without faults.
func (s *simulation) run() {
	s.startDaemon()
	s.recover()
	for episodes := 0; s.faults < leastFaults || s.rotations < leastRotations; episodes++ {
		if episodes == 50 {
			s.fail("only %d rotations and %d faults", s.rotations, s.faults)
		}
		for range 1 + s.chance.IntN(3) {
			s.begin(faults[s.chance.IntN(len(faults))])
			s.pass(s.upTo(s.lifetime / 4))
		}
		for len(s.active) > 0 {
			s.advance()
		}
		if s.oneIn(4) && s.rotations < leastRotations {
			continue
		}
		s.recover()
		// A changed entry makes SPIRE reissue at once, which costs less than waiting.
		for range min(6, leastRotations-s.rotations) {
			s.agent.stale[client] = true
			s.pass(pollInterval + s.upTo(time.Second))
		}
	}
	s.recover()
	s.checkNoLeftovers()
}

// recover waits out the time that the node has to become healthy again, and checks that it is.
func (s *simulation) recover() {
	for !s.faultFree() || !s.wasFaultFree {
		s.advance()
	}
}

func (s *simulation) note(format string, args ...any) {
	s.trace = append(s.trace, fmt.Sprintf("%10.3f ", time.Since(s.began).Seconds())+fmt.Sprintf(format, args...))
}

func (s *simulation) fail(format string, args ...any) {
	s.t.Helper()
	s.t.Fatalf("at %.3f: %s", time.Since(s.began).Seconds(), fmt.Sprintf(format, args...))
}

func (s *simulation) end() {
	s.killDaemon()
	s.limitFiles(unix.RLIM_INFINITY)
	if *onlySeed != 0 {
		fmt.Println(strings.Join(s.trace, "\n"))
	}
}
