package health

import (
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// disk is the filesystem of the server's state.
type disk struct {
	free               uint64
	noInodes, readOnly bool
	err                error
}

func (d disk) full() bool { return d.err == nil && (d.free < fullDisk || d.noInodes) }

func readDisk(root layout.Root) disk {
	var s unix.Statfs_t
	if err := unix.Statfs(root.Path(layout.ServerStateDir), &s); err != nil {
		return disk{err: os.NewSyscallError("statfs", err)}
	}
	blocks := s.Bavail
	if os.Geteuid() == 0 {
		blocks = s.Bfree // with those that are reserved for root
	}
	// A filesystem with no fixed number of inodes reports none at all.
	return disk{free: blocks * uint64(s.Frsize), noInodes: s.Files > 0 && s.Ffree == 0, readOnly: s.Flags&unix.ST_RDONLY != 0}
}

// DiskIsFull reports whether the server's state has no room now. It costs one system call.
func DiskIsFull(root layout.Root) bool { return readDisk(root).full() }

// TestClockFile says under a test's root that the clock is synchronised, since no test may change the real one.
const TestClockFile = "/clock-synchronised"

func clockSynchronised(root layout.Root) (bool, error) {
	if root != "" {
		return root.Has(TestClockFile), nil
	}
	return kernelClockSynchronised()
}

// kernelClockSynchronised goes by the maximum error, as timedatectl does. The kernel sets that to its
// limit when the clock is stepped, and an NTP client lowers it. The flag STA_UNSYNC is of no
// use, because chrony leaves it set unless the kernel is to write the hardware clock.
func kernelClockSynchronised() (bool, error) {
	const limit = 16 * time.Second
	var state unix.Timex // with no mode set, the call only reads
	if _, err := unix.Adjtimex(&state); err != nil {
		return false, os.NewSyscallError("adjtimex", err)
	}
	return time.Duration(state.Maxerror)*time.Microsecond < limit, nil
}
