package authorizer

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

const formatVersion = 1

// record is all that the files are made from. The list is stored without its signature, which expires.
type record struct {
	Version int           `json:"version"`
	List    denylist.List `json:"list"`
	// Written is when the file first held the latest revocation.
	Written uptimeMark `json:"written,omitzero"`
	// Stopped is set from Stop until Prepare.
	Stopped bool `json:"stopped,omitempty"`
	// Site is the last good content of the site's file, and Link where that file led, if it is a link.
	Site string `json:"site"`
	Link string `json:"link,omitempty"`
	// Flags are those that last chose the API server's authorizers, before our file did.
	Flags []string `json:"flags,omitempty"`
}

// loadRecord returns the zero record if no copy is intact.
func loadRecord(root layout.Root, trySpare bool) (record, error) {
	paths := []string{layout.AuthorizerRecordFile}
	if trySpare {
		paths = append(paths, layout.AuthorizerSpareFile)
	}
	for _, path := range paths {
		r, err := versioned.ReadOrZero[record](root.Path(path), formatVersion)
		if err != nil {
			return record{}, err
		}
		if _, err := parseSite([]byte(r.Site)); err == nil {
			return r, nil
		}
	}
	return record{}, nil
}

func (r record) save(root layout.Root) error {
	r.Version = formatVersion
	err := versioned.Write(root.Path(layout.AuthorizerRecordFile), r)
	if root.Has(layout.StateFile) {
		err = errors.Join(err, versioned.Write(root.Path(layout.AuthorizerSpareFile), r))
	}
	return err
}

// uptimeMark is when a revocation was written. It uses the kernel's uptime, which a step of the clock does not move.
type uptimeMark struct {
	CloseFrom uint64        `json:"closeFrom"`
	Boot      string        `json:"boot"`
	Uptime    time.Duration `json:"uptime"`
}

// uptimeError is more than /proc/uptime rounds off.
const uptimeError = 20 * time.Millisecond

func markNow(root layout.Root, closeFrom uint64) (uptimeMark, error) {
	boot, bootErr := os.ReadFile(root.Path("/proc/sys/kernel/random/boot_id"))
	uptime, err := process.Uptime(root)
	if err := errors.Join(bootErr, err); err != nil {
		return uptimeMark{}, fmt.Errorf("reading the uptime: %w", err)
	}
	return uptimeMark{closeFrom, strings.TrimSpace(string(boot)), uptime}, nil
}

// at converts the mark to the wall clock, erring on the late side. It returns the zero time for a mark from an earlier
// boot.
func (m uptimeMark) at(root layout.Root) (time.Time, error) {
	now, err := markNow(root, 0)
	if err != nil || now.Boot != m.Boot || now.Uptime < m.Uptime {
		return time.Time{}, err
	}
	return time.Now().Add(m.Uptime - now.Uptime + uptimeError), nil
}
