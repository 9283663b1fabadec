package main

import (
	"slices"
	"testing"
	"time"
)

func TestTheSeedAloneDecidesTheSchedule(t *testing.T) {
	if !slices.Equal(schedule(7, deckTime), schedule(7, deckTime)) {
		t.Error("one seed gave two schedules")
	}
	if slices.Equal(schedule(7, deckTime), schedule(8, deckTime)) {
		t.Error("two seeds gave one schedule")
	}
}

func TestAFullRunHasEveryKindOfFaultShortAndLongAndSomeAtOnce(t *testing.T) {
	for seed := range uint64(100) {
		faults := schedule(seed, deckTime)
		has := func(onServer bool, c card) bool {
			return slices.ContainsFunc(faults, func(f fault) bool {
				fits := map[span]bool{instant: f.length == 0, short: f.length > 0 && f.length < tolerance, long: f.length > certLifetime}
				return (f.host == server) == onServer && f.kind == c.kind && fits[c.span]
			})
		}
		for onServer, cards := range map[bool][]card{true: serverCards, false: nodeCards} {
			for _, c := range cards {
				if !has(onServer, c) {
					t.Errorf("seed %d lacks %+v", seed, c)
				}
			}
		}
		atOnce := false
		for i, f := range faults[1:] {
			atOnce = atOnce || f.at < faults[i].at+faults[i].length
		}
		if !atOnce {
			t.Errorf("seed %d has no two faults at once", seed)
		}
	}
}

func TestAScheduleLeavesSomethingToJudge(t *testing.T) {
	for seed := range uint64(100) {
		for _, total := range []time.Duration{shortestRun, 7 * time.Minute, deckTime, 3 * time.Hour} {
			faults := schedule(seed, total)
			for i, f := range faults {
				if f.at < calmStart || f.settled() > total-calmEnd {
					t.Fatalf("seed %d: %q at %s reaches into the calm at an end of %s", seed, f, f.at, total)
				}
				if f.host == elder && f.endsDaemon() {
					t.Fatalf("seed %d: %q ends the daemon that must live", seed, f)
				}
				sparesPlugins := !f.hits(elder) || f.kind == killKubelet || f.kind == cutAPI || f.kind == fullDisk
				if total >= deckTime && !sparesPlugins && f.settled() > total-longEnough {
					t.Fatalf("seed %d: %q at %s leaves a plugin too short a life", seed, f, f.at)
				}
				for _, earlier := range faults[:i] {
					shared := earlier.hits(f.host) || f.hits(earlier.host)
					mayOverlap := earlier.host != f.host && earlier.severe() && f.severe()
					if shared && !mayOverlap && f.at < earlier.settled() {
						t.Fatalf("seed %d: %q at %s comes before the end of %q", seed, f, f.at, earlier)
					}
				}
			}
		}
	}
}
