// Package activity remembers, on one server, each machine's last attestation
// and last refusal. It informs operators, and says which callers get a reserved
// slot in a flood, and which event logs the server has read. Its loss changes no
// verdict. Standings shares the essentials with all servers.
package activity

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/version"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	formatVersion = 1

	// maxPending caps the records of unenrolled machines. Anyone can cause one, so they never push out a node's.
	maxPending = 256
	maxNamed   = 2 * policy.MaxNodes

	// After a write, the next waits minPause, and a second more for each writeRate bytes.
	minPause  = time.Second
	writeRate = 256 << 10
	// renewalRate is writeRate while only the times of attestations have changed. That is so
	// all day in a large fleet, and the disk is often etcd's too.
	renewalRate = 32 << 10
	// These keep a node that attests from looking an hour old in the file, which `boot` would refuse.
	longestRenewalPause = 5 * time.Minute
	longestRenewalGap   = 45 * time.Minute
)

// Record is what the server last saw of a machine that proved itself.
type Record struct {
	Kind    string `json:"kind"`
	ID      string `json:"id"`
	HostKey string `json:"hostKey,omitempty"`
	// Node is empty for an unenrolled machine.
	Node string    `json:"node,omitempty"`
	Seen time.Time `json:"seen"`
	// Hostname and Addresses are the machine's own claims, and are not verified.
	Hostname  string       `json:"hostname,omitempty"`
	Addresses []netip.Addr `json:"addresses,omitempty"`
	Boot      *Boot        `json:"boot,omitempty"`
	// Endorsement is nil for an unenrolled machine, and while the policy asks for none.
	Endorsement *Endorsement `json:"endorsement,omitempty"`
	Attested    time.Time    `json:"attested,omitzero"`
	Refusal     *Refusal     `json:"refusal,omitempty"`
	// Evidence is the hash of the evidence with which the node last attested.
	Evidence string `json:"evidence,omitempty"`
	// LogDigest names the event log from which Boot.SecureBoot was read.
	LogDigest []byte `json:"logDigest,omitempty"`
}

// Endorsement is a node's EK certificate and chain, as it sent them.
type Endorsement struct {
	Certificate   []byte `json:"certificate,omitempty"`
	Intermediates []byte `json:"intermediates,omitempty"`
}

// Facts returns e as a verifier gave it.
func (e Endorsement) Facts() verify.Endorsement { return verify.Endorsement(e) }

// Refusal is a refusal and its time.
type Refusal struct {
	Time time.Time `json:"time"`
	attest.Refusal
}

// Machine returns the machine that the record is about.
func (r Record) Machine() identity.Machine {
	return identity.Machine{Kind: r.Kind, ID: r.ID, HostKey: r.HostKey}
}

// Refused reports whether the machine's last attempt was refused.
func (r Record) Refused() bool { return r.Refusal != nil && !r.Refusal.Time.Before(r.Attested) }

// Candidate returns the machine as it last presented itself.
func (r Record) Candidate() admit.Candidate {
	return admit.Candidate{Facts: verify.Facts{Machine: r.Machine(), Boot: r.Boot.Facts()}, Hostname: r.Hostname, Addresses: r.Addresses}
}

type file struct {
	Version int `json:"version"`
	// Release is that of the server which wrote the file.
	Release  string   `json:"release,omitempty"`
	Machines []Record `json:"machines"`
}

// Read returns the stored records.
func Read(root layout.Root) (map[identity.Machine]Record, error) {
	stored, err := versioned.Read[file](root.Path(layout.ActivityFile), formatVersion)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	records := map[identity.Machine]Record{}
	for _, record := range stored.Machines {
		if stored.Release != version.Version {
			record.LogDigest = nil // this release may read the same log more strictly
		}
		records[record.Machine()] = record
	}
	return records, nil
}

// Log collects records in memory, and writes them at a bounded rate.
type Log struct {
	path string
	// renewed gets a value when only a record's times have changed, and dirty for any other change.
	dirty, renewed chan struct{}

	mu             sync.Mutex
	named, pending map[identity.Machine]Record
	// known has the Evidence of each named record.
	known     map[string]bool
	mostKnown int
}

// NewLog returns a log that starts with the given records.
func NewLog(root layout.Root, records map[identity.Machine]Record) *Log {
	l := &Log{
		path:    root.Path(layout.ActivityFile),
		dirty:   make(chan struct{}, 1),
		renewed: make(chan struct{}, 1),
		named:   map[identity.Machine]Record{},
		pending: map[identity.Machine]Record{},
		known:   map[string]bool{},
	}
	for _, record := range records {
		l.put(record)
	}
	return l
}

// Note records a decision. It never waits for the disk.
func (l *Log) Note(now time.Time, c admit.Candidate, d admit.Decision) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now = now.UTC()
	old := l.named[c.Machine]
	r := old
	r.Kind, r.ID, r.HostKey, r.Node, r.Seen = c.Machine.Kind, c.Machine.ID, c.Machine.HostKey, d.Node, now
	r.Hostname, r.Addresses, r.Boot = c.Hostname, c.Addresses, newBoot(c.Boot)
	if r.LogDigest = nil; c.Boot != nil {
		r.LogDigest = c.Boot.LogDigest
	}
	if r.Endorsement = nil; d.Node != "" {
		r.Endorsement = (*Endorsement)(c.Endorsement)
	}
	// After the clock was set back, the earlier outcome would look like the later one.
	if r.Attested.After(now) {
		r.Attested = now
	}
	if r.Refusal != nil && r.Refusal.Time.After(now) {
		r.Refusal = nil
	}
	if d.Refusal != nil {
		r.Refusal = &Refusal{now, *d.Refusal}
	} else {
		r.Attested = now
	}
	l.put(r)
	if r.renews(old) {
		signal(l.renewed)
	} else {
		signal(l.dirty)
	}
}

// renews reports whether r and old are grants that follow each other closely, and differ only in their times.
func (r Record) renews(old Record) bool {
	if gap := r.Attested.Sub(old.Attested); gap < 0 || gap > longestRenewalGap || old.Refused() {
		return false
	}
	old.Seen, old.Attested = r.Seen, r.Attested
	return reflect.DeepEqual(old, r)
}

// Recognise records the evidence that a node has proved.
func (l *Log) Recognise(machine identity.Machine, node, evidence string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r, ok := l.named[machine]
	if !ok {
		r = Record{Kind: machine.Kind, ID: machine.ID, HostKey: machine.HostKey, Node: node, Seen: time.Now().UTC()}
	}
	if r.Evidence != evidence {
		r.Evidence = evidence
		l.put(r)
		signal(l.dirty)
	}
}

// Knows reports whether a node last attested with that evidence.
func (l *Log) Knows(evidence string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.known[evidence]
}

// RefusedSince reports whether a node has proved itself after a time, and was refused.
func (l *Log) RefusedSince(machine identity.Machine, since time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.named[machine]
	return r.Refused() && r.Refusal.Time.After(since)
}

// AnyAttested reports whether a node has ever attested to this server.
func (l *Log) AnyAttested() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.known) > 0
}

// MostNodes returns the most nodes that this server has known at once since its start.
// It does not fall, so an autoscaler cannot move a fleet back and forth over a threshold.
func (l *Log) MostNodes() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.mostKnown
}

// Forget drops the record of a machine that is gone.
func (l *Log) Forget(machine identity.Machine) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.drop(machine)
	signal(l.dirty)
}

func signal(changed chan<- struct{}) {
	select {
	case changed <- struct{}{}:
	default:
	}
}

func (l *Log) put(r Record) {
	l.drop(r.Machine())
	records, limit := l.named, maxNamed
	if r.Node == "" {
		records, limit = l.pending, maxPending
	} else if r.Evidence != "" {
		l.known[r.Evidence] = true
		l.mostKnown = max(l.mostKnown, len(l.known))
	}
	records[r.Machine()] = r
	if len(records) > limit {
		oldest := r
		for _, other := range records {
			if other.Seen.Before(oldest.Seen) {
				oldest = other
			}
		}
		l.drop(oldest.Machine())
	}
}

func (l *Log) drop(machine identity.Machine) {
	delete(l.known, l.named[machine].Evidence)
	delete(l.named, machine)
	delete(l.pending, machine)
}

// Run writes changes until ctx ends, and then once more.
func (l *Log) Run(ctx context.Context, report func(error)) {
	if err := atomicfile.RemoveLeftovers(l.path); err != nil {
		report(err)
	}
	for renewalDue := time.Now(); l.awaitChange(ctx, renewalDue); {
		size, err := l.write()
		pause := minPause + time.Duration(size)*time.Second/writeRate
		renewalDue = time.Now().Add(min(time.Duration(size)*time.Second/renewalRate, longestRenewalPause))
		if err != nil {
			report(err)
			signal(l.dirty)
			pause = time.Minute
		}
		retry.Sleep(ctx, pause)
	}
	if len(l.dirty)+len(l.renewed) > 0 {
		if _, err := l.write(); err != nil {
			report(err)
		}
	}
}

// awaitChange returns true when a write is due, and false once ctx has ended.
func (l *Log) awaitChange(ctx context.Context, renewalDue time.Time) bool {
	var renewed <-chan struct{} // nil until renewalDue
	for due := time.After(time.Until(renewalDue)); ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case <-due:
			renewed = l.renewed
		case <-renewed:
			return true
		case <-l.dirty:
			return true
		}
	}
	return false
}

func (l *Log) write() (size int, err error) {
	stored := file{Version: formatVersion, Release: version.Version}
	l.mu.Lock()
	stored.Machines = slices.AppendSeq(stored.Machines, maps.Values(l.named))
	stored.Machines = slices.AppendSeq(stored.Machines, maps.Values(l.pending))
	l.mu.Unlock()
	slices.SortFunc(stored.Machines, func(a, b Record) int { return cmp.Compare(a.ID, b.ID) })
	data, err := json.Marshal(stored)
	if err != nil {
		return 0, err
	}
	return len(data), atomicfile.Write(l.path, data, 0o600)
}
