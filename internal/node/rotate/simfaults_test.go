package rotate_test

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

type faultKind string

// The faults that other parts of the simulation ask about.
const (
	serverDown         faultKind = "SPIRE's server is down"
	agentDown          faultKind = "the agent is down"
	agentStuck         faultKind = "the agent's stream is open and silent"
	updatesLackRoles   faultKind = "updates lack roles, and hold old and foreign SVIDs"
	composerMissing    faultKind = "SVIDs lack their subject"
	identityWithdrawn  faultKind = "the policy withdraws the named identity"
	attestationFails   faultKind = "attestation fails"
	attestationRefused faultKind = "attestation is refused"
	attestationHangs   faultKind = "attestation hangs"
	apiDown            faultKind = "the API server is down"
	apiHangs           faultKind = "the API server hangs"
	apiRefuses         faultKind = "the API server refuses all"
	diskFull           faultKind = "the disk is full"
	daemonDown         faultKind = "the daemon is killed"
	clockWrong         faultKind = "the node's clock is wrong"
	kubeletDown        faultKind = "the kubelet does not answer"
	proxyDown          faultKind = "kube-proxy does not run"
	rootChanges        faultKind = "the root changes before the API server has the new one"
)

// fault is a kind, and what it does besides being active.
type fault struct {
	kind faultKind
	// begin may return what to do at the end, which is called until it says that it is done.
	begin func(*simulation) (end func() bool)
}

type activeFault struct {
	until time.Time
	end   func() bool
}

var faults = []fault{
	{kind: serverDown}, {kind: agentStuck}, {kind: attestationFails}, {kind: attestationRefused}, {kind: attestationHangs},
	{kind: apiDown}, {kind: apiHangs}, {kind: apiRefuses},
	{agentDown, func(s *simulation) func() bool { s.restartAgent(); return nil }},
	{updatesLackRoles, func(s *simulation) func() bool {
		s.reissueAll()
		return func() bool { s.agent.unsent = true; return true }
	}},
	{composerMissing, func(s *simulation) func() bool { s.reissueAll(); return func() bool { s.reissueAll(); return true } }},
	{identityWithdrawn, func(s *simulation) func() bool { return func() bool { s.agent.stale[backup] = true; return true } }},
	{diskFull, (*simulation).fillDisk},
	{daemonDown, (*simulation).killInMidWrite},
	{clockWrong, (*simulation).setClockWrong},
	{"files are deleted or overwritten", func(s *simulation) func() bool { s.damageFiles(); return nil }},
	{"the machine is suspended", func(s *simulation) func() bool { s.freeze(s.upTo(3 * s.lifetime)); return nil }},
	{"the power is cut past every lifetime", (*simulation).cutPower},
	{rootChanges, (*simulation).changeRoot},
	{kind: kubeletDown}, {kind: proxyDown},
	{"the agent is frozen", (*simulation).freezeAgent},
	{"the daemon is frozen, until its watchdog ends it", func(s *simulation) func() bool { s.freeze(s.upTo(time.Minute)); s.killDaemon(); return nil }},
	{"a folder is deleted", func(s *simulation) func() bool { s.deleteFolder(); return nil }},
	{"the server's clock is ahead", (*simulation).setServerClockAhead},
}

func (s *simulation) has(kind faultKind) bool { return s.active[kind] != nil }

func (s *simulation) begin(f fault) {
	if s.has(f.kind) {
		return
	}
	synctest.Wait()
	s.checkFiles()
	// Most faults end before a certificate expires, and some outlast every certificate.
	length := s.upTo([]time.Duration{20 * time.Second, s.lifetime / 2, s.lifetime, 2 * s.lifetime}[s.chance.IntN(4)])
	s.note("BEGIN %s, for %s", f.kind, length.Round(time.Second))
	active := new(activeFault)
	s.active[f.kind] = active
	s.faults++
	if f.begin != nil {
		active.end = f.begin(s)
	}
	active.until = time.Now().Add(length)
}

func (s *simulation) endFaults() {
	for _, kind := range slices.Sorted(maps.Keys(s.active)) {
		if active := s.active[kind]; !time.Now().Before(active.until) && (active.end == nil || active.end()) {
			s.note("END %s", kind)
			delete(s.active, kind)
			s.lastFaultEnd = time.Now()
		}
	}
}

// fillDisk makes every write stop after a few bytes.
func (s *simulation) fillDisk() func() bool {
	s.limitFiles(s.chance.Uint64N(100) + 10)
	return func() bool { s.limitFiles(unix.RLIM_INFINITY); return true }
}

func (s *simulation) limitFiles(size uint64) {
	var limit unix.Rlimit
	s.must(unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	limit.Cur = min(size, limit.Max)
	s.must(unix.Setrlimit(unix.RLIMIT_FSIZE, &limit))
}

func (s *simulation) killInMidWrite() func() bool {
	s.killDaemon()
	dir, name := filepath.Split(s.root.Path(layout.CredentialFile(simulatedRoles[s.chance.IntN(len(simulatedRoles))])))
	if err := os.WriteFile(dir+"."+name+"123", []byte("-----"), 0o600); !errors.Is(err, os.ErrNotExist) {
		s.must(err)
	}
	return nil
}

func (s *simulation) damageFiles() {
	damage := func(path string) {
		if path = s.root.Path(path); s.oneIn(2) {
			s.must(os.RemoveAll(path))
		} else if err := os.WriteFile(path, []byte("garbage")[:7*s.chance.IntN(2)], 0o600); !errors.Is(err, os.ErrNotExist) {
			s.must(err)
		}
		s.note("damaged %s", filepath.Base(filepath.Dir(path))+"/"+filepath.Base(path))
	}
	for _, role := range simulatedRoles {
		if s.oneIn(2) {
			damage(layout.CredentialFile(role))
			s.damaged(role)
		}
	}
	for _, path := range derivedFiles {
		if s.oneIn(4) {
			damage(path)
		}
	}
}

func (s *simulation) deleteFolder() {
	folder := []string{layout.StateDir, layout.KubeletDir, layout.KubeProxyDir, layout.IdentityDir}[s.chance.IntN(4)]
	s.must(os.RemoveAll(s.root.Path(folder)))
	s.note("deleted %s", folder)
	for _, role := range simulatedRoles {
		if strings.HasPrefix(layout.CredentialFile(role), folder+"/") {
			s.damaged(role)
		}
	}
}

// freezeAgent is a fault that only the node can end.
func (s *simulation) freezeAgent() func() bool {
	s.agent.frozenSince = time.Now()
	return func() bool {
		since := s.agent.frozenSince
		if !since.IsZero() && s.daemon != nil && min(time.Since(since), time.Since(s.startedAt)) > time.Minute {
			s.fail("guarantee 6: the frozen agent was not restarted")
		}
		return since.IsZero()
	}
}

// setServerClockAhead leaves the agent with SVIDs that are dated ahead. SPIRE does not replace them.
func (s *simulation) setServerClockAhead() func() bool {
	s.serverAhead = 10*time.Minute + 3*s.lifetime + s.upTo(24*time.Hour)
	s.note("the server's clock is ahead by %s", s.serverAhead)
	if s.oneIn(2) {
		s.reissueAll()
	}
	return func() bool { s.serverAhead = 0; return true }
}

// derivedFiles follow from the grant and the roots.
var derivedFiles = []string{layout.StateFile, layout.BundleFile, layout.KubeletCAFile, layout.KubeletClientCAFile, layout.KubeProxyCAFile, layout.KubeProxyKubeconfig}

func (s *simulation) cutPower() func() bool {
	s.killDaemon()
	s.restartAgent()
	if s.oneIn(2) {
		s.damageFiles()
	}
	time.Sleep(2*s.lifetime + s.upTo(30*24*time.Hour))
	return nil
}

// freeze lets time pass in which the node does nothing after its present round.
func (s *simulation) freeze(d time.Duration) {
	s.frozenUntil = time.Now().Add(d)
	time.Sleep(d + time.Nanosecond)
	synctest.Wait()
	s.extendDeadlines(d)
}

// setClockWrong makes the node's clock jump ahead or fall behind, and later be
// right again. Simulated time cannot go back, so the others' clocks jump instead.
func (s *simulation) setClockWrong() func() bool {
	offset := s.upTo([]time.Duration{30 * time.Second, 3 * s.lifetime}[s.chance.IntN(2)])
	if s.oneIn(2) {
		s.note("the clock jumps ahead by %s", offset)
		s.skew = -offset
		s.freeze(offset)
		return func() bool { s.skew = 0; return true }
	}
	s.note("the clock is behind by %s", offset)
	s.skew = offset
	return func() bool { s.freeze(offset); s.checkFiles(); s.skew = 0; return true }
}

// changeRoot publishes a new root, and signs with it once the node has stored it:
// a node that misses that is the documented exception. The API server accepts the
// new root only at the end, and then the old one goes.
func (s *simulation) changeRoot() func() bool {
	next := svidtest.NewCA(s.t)
	s.roots, s.agent.unsent = []*svidtest.CA{s.issuer, next}, true
	for waited := 0; ; waited++ {
		s.active[rootChanges].until = time.Now().Add(time.Hour)
		s.advance()
		if server, err := serverconn.Load(s.root, "", svidtest.Domain); err == nil && server.Bundle.HasX509Authority(next.Root) {
			break
		}
		if len(s.active) > 1 || s.hanging {
			waited = 0
		} else if waited > 30 {
			s.fail("the new root was not stored")
		}
	}
	s.note("SPIRE signs under the new root")
	s.issuer = next
	s.reissueAll()
	if s.oneIn(2) {
		s.begin(fault{kind: apiDown}) // it is restarted for the new root
	}
	return func() bool {
		if !slices.Contains(s.trusted, next) {
			s.note("the API server takes the new root")
			s.trusted, s.lastFaultEnd = append(s.trusted, next), time.Now()
		}
		if slices.ContainsFunc(simulatedRoles, func(role identity.Role) bool { return s.disk[role].svid == nil || s.disk[role].issuer != next }) {
			if len(s.active) == 1 && !s.hanging && time.Since(s.lastFaultEnd) > s.recovery()+s.lifetime {
				s.fail("some certificates stay under the old root")
			}
			return false
		}
		s.roots, s.trusted, s.agent.unsent = []*svidtest.CA{next}, []*svidtest.CA{next}, true
		return true
	}
}
