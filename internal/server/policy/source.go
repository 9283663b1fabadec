package policy

import (
	"crypto/sha256"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

// timestampGrain is how long after a write a second one may still leave the
// file's time unchanged.
const timestampGrain = 2 * time.Second

// source follows a policy file. It is safe for concurrent use.
type source struct {
	path   string
	report func(*Policy, error)
	check  func(*Policy) error

	mu      sync.Mutex
	good    *Policy
	err     error
	settled os.FileInfo       // the file as last read, if a later write must show in it
	read    [sha256.Size]byte // the hash of what was last parsed
}

// newSource reads the policy at path. From then on report is called once for
// each change: with the new policy, or with the one that stays in force and the
// reason. It must not call the source. A policy that fails check, if that is set,
// counts as invalid. If the first policy is invalid, the error comes with a usable source.
func newSource(path string, report func(*Policy, error), check func(*Policy) error) (*source, error) {
	s := &source{path: path, check: check, report: func(*Policy, error) {}}
	s.refresh()
	if report != nil {
		s.report = report
	}
	return s, s.err
}

// Current returns the newest valid policy, or nil. It costs one stat while the file is unchanged.
func (s *source) Current() *Policy {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refresh()
	return s.good
}

// Err returns why the file on disk is not the policy in force, or nil if it is.
func (s *source) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refresh()
	return s.err
}

func (s *source) refresh() {
	// Stat follows symlinks, so a swapped link or folder shows as another file.
	info, err := os.Stat(s.path)
	if err == nil && s.settled != nil && os.SameFile(info, s.settled) &&
		info.Size() == s.settled.Size() && changeTime(info).Equal(changeTime(s.settled)) {
		return
	}
	s.settled = nil
	settled := err == nil && time.Since(changeTime(info)).Abs() > timestampGrain

	data, err := yamlfile.ReadBytes(s.path)
	if err != nil {
		s.read = [sha256.Size]byte{}
		s.fail(err)
		return
	}
	if settled {
		s.settled = info
	}
	hash := sha256.Sum256(data)
	if hash == s.read {
		return
	}
	s.read = hash
	p, err := Parse(s.path, data)
	if err == nil && s.check != nil {
		err = s.check(p)
	}
	if err != nil {
		s.fail(err)
		return
	}
	s.good, s.err = p, nil
	s.report(p, nil)
}

func (s *source) fail(err error) {
	if s.err == nil || s.err.Error() != err.Error() {
		s.report(s.good, err)
	}
	s.err = err
}

// changeTime is the inode's, because `cp -p` and rsync set the modification time back.
func changeTime(info os.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}
