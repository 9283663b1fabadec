package rotate_test

import (
	"crypto"
	"crypto/tls"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	// freshness is the most time between a check and a write that it covers. The
	// answer about a named identity may wait for a whole round in which all hangs.
	freshness = wire.Deadline + 2*time.Minute
	// restoreTime is that of one round in which all hangs, and of the wait for the next.
	restoreTime = wire.Deadline + time.Minute

	// The loop may attest this often in a burst, which each start and update
	// allow again, and otherwise once in each interval.
	fullAllowance  = 6.0
	attestInterval = 3 * time.Second
)

// observer checks the loop from outside: by its files, its calls and its status.
type observer struct {
	issued map[string]*svid
	disk   map[identity.Role]onDisk
	// lookedAt is when the files were last read.
	lookedAt     time.Time
	wasFaultFree bool
	startedAt    time.Time
	// brokenSince is since when something has not worked, while the node was not seen to say so.
	brokenSince map[string]time.Time

	allowance   float64
	lastAttempt time.Time
	hanging     bool
}

// onDisk is a credential file. Its svid is nil if it holds none.
type onDisk struct {
	*svid
	content string
	// lost is what it held before it was damaged, while the daemon still knows that.
	lost      *svid
	lostSince time.Time
}

func newObserver() observer {
	return observer{issued: map[string]*svid{}, disk: map[identity.Role]onDisk{}, brokenSince: map[string]time.Time{}}
}

// started notes that a new daemon knows only what is on disk.
func (w *observer) started() {
	w.allowance, w.startedAt = fullAllowance, time.Now()
	clear(w.brokenSince)
	for role, file := range w.disk {
		file.lost = nil
		w.disk[role] = file
	}
}

// extendDeadlines allows for a time in which the node stood still.
func (w *observer) extendDeadlines(d time.Duration) {
	clear(w.brokenSince)
	for role, file := range w.disk {
		file.lostSince = file.lostSince.Add(d)
		w.disk[role] = file
	}
}

func (s *simulation) damaged(role identity.Role) {
	file := s.disk[role]
	if file.svid != nil {
		file.lost, file.lostSince = file.svid, time.Now()
	}
	file.svid, file.content = nil, s.read(layout.CredentialFile(role))
	s.disk[role] = file
}

func (s *simulation) read(path string) string {
	data, _ := os.ReadFile(s.root.Path(path)) // absent is as bad as empty
	return string(data)
}

// recovery is how long after the last fault the node must be healthy: the
// longest retry, the agent's poll and restart, and the calls.
func (s *simulation) recovery() time.Duration {
	return max(min(s.lifetime/10, time.Minute), 10*time.Second) + 3*pollInterval + 3*s.latency
}

func (s *simulation) faultFree() bool {
	return len(s.active) == 0 && !s.hanging && time.Since(s.lastFaultEnd) > s.recovery()
}

func (s *simulation) check() {
	s.checkFiles()
	if s.daemon != nil {
		s.daemon.monitor.Look(s.t.Context())
		s.checkReadyMeansWorking()
	}
	// Reading the status costs more than all else, so it is done once the node must be healthy, and now and then.
	sample, faultFree := s.oneIn(4), s.faultFree()
	switch {
	case faultFree && (sample || !s.wasFaultFree):
		s.checkRecovered()
	case sample && s.daemon != nil:
		s.checkHealth()
	}
	s.wasFaultFree = faultFree
}

// checkFiles checks every change since the last look. The world has stood still meanwhile.
func (s *simulation) checkFiles() {
	defer func() { s.lookedAt = time.Now() }()
	for _, role := range simulatedRoles {
		file, content := s.disk[role], s.read(layout.CredentialFile(role))
		if content == file.content {
			// The key of an identity that the node takes to be withdrawn may be deleted for good.
			if s.has(diskFull) || s.daemon == nil || !s.daemon.loop.Report().State.Has(role) && role == backup {
				file.lostSince = time.Now()
				s.disk[role] = file
			} else if file.lost != nil && time.Since(file.lostSince) > restoreTime {
				s.fail("guarantee 6: the lost %s was not restored", file.lost)
			}
			continue
		}
		old, next := file.svid, s.issued[content]
		if old == nil {
			old = file.lost
		}
		switch {
		case next == nil:
			if _, err := tls.X509KeyPair([]byte(content), []byte(content)); err != nil || role != serving || old != nil {
				s.fail("guarantee 5: the %s file held %v, and now %d bytes that are no SVID", role, old, len(content))
			}
			s.note("a placeholder")
		case next == old:
			s.note("restored %s", next)
		default:
			s.note("installed %s", next)
			s.checkReplacement(role, old, next)
		}
		s.disk[role] = onDisk{svid: next, content: content}
	}
}

func (s *simulation) checkReplacement(role identity.Role, old, next *svid) {
	switch {
	case next.role != role || next.malformed:
		s.fail("guarantee 5: the %s file holds the invalid %s", role, next)
	case next.attested.IsZero():
		s.fail("guarantee 3: %s was installed, and no passed check covered its key", next)
	case next.attested.Before(s.lookedAt.Add(-freshness)) && next.attested.After(s.frozenUntil):
		s.fail("guarantee 3: %s was installed %s after its check", next, s.lookedAt.Sub(next.attested))
	case s.works(old) && time.Now().Before(old.Leaf().NotAfter) && !s.works(next):
		s.fail("guarantee 5: the working %s gave way to the broken %s", old, next)
	}
	if role == client {
		s.rotations++
	}
}

// checkAttempt checks the start of an attestation, and returns the SVIDs that it is bound to.
func (s *simulation) checkAttempt(keys string) (covered []*svid) {
	s.allowance = min(s.allowance+float64(time.Since(s.lastAttempt))/float64(attestInterval), fullAllowance) - 1
	s.lastAttempt = time.Now()
	if s.allowance < 0 && !s.t.Failed() {
		s.t.Errorf("at %s: the node attests too often", time.Since(s.began))
	}
	newKey := false
	for subset := 1; subset < 1<<len(simulatedRoles) && keys != ""; subset++ {
		var public []crypto.PublicKey
		covered, newKey = nil, false
		for i, role := range simulatedRoles {
			if c := s.daemon.offered[role]; c != nil && subset&(1<<i) != 0 {
				covered, public, newKey = append(covered, c), append(public, c.Leaf().PublicKey), newKey || c.attested.IsZero()
			}
		}
		if hash, _ := attest.KeysHash(public...); hash == keys {
			break
		}
		covered, newKey = nil, false
	}
	if s.faultFree() && !newKey && !s.t.Failed() {
		s.t.Errorf("at %s: a healthy node attests with no new key", time.Since(s.began))
	}
	return covered
}

// checkHealth compares the status with what the observer knows.
func (s *simulation) checkHealth() status.Status {
	health := s.status()
	for _, problem := range append(health.Problems, health.Warnings...) {
		if problem.Code == "" || problem.Remedy == "" {
			s.fail("the problem %+v lacks a code or a remedy", problem)
		}
	}
	if !health.Ready {
		return health
	}
	if s.daemon.lastCheckFailed {
		s.fail("ready, though the last check failed")
	}
	for _, role := range []identity.Role{client, serving} {
		if c := s.disk[role].svid; c == nil || time.Until(c.Leaf().NotAfter) < s.lifetimeOf(role)/5 {
			s.fail("ready, though the %s file holds %v, which is missing or near its end", role, c)
		}
	}
	return health
}

func (s *simulation) checkRecovered() {
	if health := s.checkHealth(); !health.Ready || len(health.Warnings) > 0 {
		s.fail("guarantee 6: %s after the last fault, the problems are %+v and the warnings %+v", time.Since(s.lastFaultEnd), health.Problems, health.Warnings)
	}
	for _, role := range simulatedRoles {
		if c, offer := s.disk[role].svid, s.agent.current[role]; !s.works(c) || c != offer && c != s.agent.previous[role] {
			s.fail("guarantee 6: the %s file holds %v, and SPIRE offers %v", role, c, offer)
		}
	}
	for _, path := range derivedFiles {
		if info, err := os.Stat(s.root.Path(path)); err != nil || info.Size() < 100 {
			s.fail("guarantee 6: %s was not written again", path)
		}
	}
}

func (s *simulation) checkNoLeftovers() {
	s.must(filepath.WalkDir(string(s.root), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && strings.HasPrefix(entry.Name(), ".") {
			s.fail("the temporary file %s stays", path)
		}
		return err
	}))
}
