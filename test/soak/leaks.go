package main

import (
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/lab"
)

const (
	// warmUp covers the first collections of a process, until which its heap only grows.
	warmUp = 3 * time.Minute
	// longEnough is the age from which a process can show a leak.
	longEnough = 8 * time.Minute
	// A socket or a journal file of SQLite may be there in one sample and not in another.
	spareFiles = 3
)

// allowance is the growth that is noise. One goroutine or descriptor lost at
// each rotation exceeds it.
var allowance = usage{kilobytes: 4096, goroutines: 4, descriptors: 3}

// trend is what one process held, early and late in its life. These are medians:
// it holds more during an attestation, and less while its peer is away.
type trend struct {
	processSample
	age         time.Duration
	early, late usage
}

func (t trend) String() string {
	return fmt.Sprintf("%s, %s, over %s: %d to %d kB, %d to %d goroutines, %d to %d descriptors", t.host, t.program, t.age.Round(time.Minute),
		t.early.kilobytes, t.late.kilobytes, t.early.goroutines, t.late.goroutines, t.early.descriptors, t.late.descriptors)
}

// trends covers the processes that lived long enough.
func (r *record) trends() (trends []trend) {
	var pids []int
	lives := map[int][]processSample{}
	for _, s := range r.processes {
		if lives[s.pid] == nil {
			pids = append(pids, s.pid)
		}
		lives[s.pid] = append(lives[s.pid], s)
	}
	for _, pid := range pids {
		life := lives[pid]
		born, last := life[0].at, life[len(life)-1]
		if last.at.Sub(born) < longEnough {
			continue
		}
		grown := life[slices.IndexFunc(life, func(s processSample) bool { return s.at.Sub(born) >= warmUp }):]
		part := max(1, len(grown)/4)
		trends = append(trends, trend{last, last.at.Sub(born), median(grown[:part]), median(grown[len(grown)-part:])})
	}
	return trends
}

func median(samples []processSample) usage {
	var kilobytes, goroutines, descriptors []int
	for _, s := range samples {
		kilobytes, goroutines, descriptors = append(kilobytes, s.kilobytes), append(goroutines, s.goroutines), append(descriptors, s.descriptors)
	}
	middle := func(values []int) int {
		slices.Sort(values)
		return values[len(values)/2]
	}
	return usage{middle(kilobytes), middle(goroutines), middle(descriptors)}
}

func flatUsage(r *record) (found []string) {
	trends := r.trends()
	for _, t := range trends {
		if t.late.kilobytes > t.early.kilobytes+allowance.kilobytes || t.late.goroutines > t.early.goroutines+allowance.goroutines ||
			t.late.descriptors > t.early.descriptors+allowance.descriptors {
			found = append(found, t.String())
		}
	}
	for _, p := range programs {
		if r.ended.Sub(r.began) >= deckTime && !slices.ContainsFunc(trends, func(t trend) bool { return t.program == p }) {
			found = append(found, fmt.Sprintf("no `%s` lived for %s, though the schedule spares one", p, longEnough))
		}
	}
	return found
}

func (r *record) samplesOf(host lab.Host) []hostSample {
	return slices.DeleteFunc(slices.Clone(r.hosts), func(s hostSample) bool { return s.host != host })
}

func noFilesPileUp(r *record) (found []string) {
	for _, host := range append([]lab.Host{server}, nodes...) {
		samples := r.samplesOf(host)
		if len(samples) < 2 {
			found = append(found, fmt.Sprintf("%s could not be sampled", host))
			continue
		}
		first, previous, last := samples[0], samples[len(samples)-2], samples[len(samples)-1]
		// What is in only one of the last two samples is a write under way.
		added := slices.DeleteFunc(slices.Clone(last.files), func(file string) bool {
			return slices.Contains(first.files, file) || !slices.Contains(previous.files, file)
		})
		temporary := slices.ContainsFunc(added, func(file string) bool { return strings.HasPrefix(path.Base(file), ".") })
		if temporary || len(last.files) > len(first.files)+spareFiles {
			found = append(found, violation(last.at, host, "%d files became %d, with %v", len(first.files), len(last.files), added))
		}
	}
	return found
}

func flatHandles(r *record) (found []string) {
	for _, node := range nodes {
		samples := r.samplesOf(node)
		for _, s := range samples {
			if len(s.loadedHandles) > 0 {
				found = append(found, violation(s.at, node, "%v stay loaded", s.loadedHandles))
			}
			if !slices.Equal(s.storedHandles, samples[0].storedHandles) {
				found = append(found, violation(s.at, node, "%v became %v", samples[0].storedHandles, s.storedHandles))
			}
		}
	}
	return found
}
