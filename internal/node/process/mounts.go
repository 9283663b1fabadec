package process

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// maxMountTable holds some 30,000 mounts.
const maxMountTable = 8 << 20

// mount is a line of mountinfo: source, a path from the top of a device's file system, is mounted at target.
type mount struct {
	device, source, target string
	deleted                bool
}

var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// readMounts is not procfs's, which rejects the whole table for one mount that has a space in its options.
func readMounts(dir string) (mounts []mount) {
	file, err := os.Open(filepath.Join(dir, "mountinfo"))
	if err != nil {
		return nil
	}
	defer file.Close()
	lines := bufio.NewScanner(io.LimitReader(file, maxMountTable))
	lines.Buffer(nil, maxMountTable)
	for lines.Scan() {
		if fields := strings.SplitN(lines.Text(), " ", 6); len(fields) == 6 {
			source, deleted := strings.CutSuffix(unescape.Replace(fields[3]), "//deleted")
			mounts = append(mounts, mount{fields[2], source, unescape.Replace(fields[4]), deleted})
		}
	}
	return mounts
}

// hostFolder tells which mounts of other processes come from a folder of the host. Looking through
// /proc/PID/root would take CAP_SYS_PTRACE. A source's name alone proves nothing: a pod
// can make any path in a volume of its own.
type hostFolder struct {
	// path has no link in it.
	path string
	// ours are this process's mounts at or above it.
	ours []mount
}

func newHostFolder(root layout.Root, path string) hostFolder {
	top, _ := filepath.EvalSymlinks(root.Path("/"))
	if resolved, err := filepath.EvalSymlinks(root.Path(path)); err == nil {
		path, _ = below(top, resolved)
	}
	return hostFolder{path, slices.DeleteFunc(readMounts(root.Path("/proc/self")), func(m mount) bool { return !within(m.target, path) })}
}

// sources returns the paths that the source of m has on the host, if it is on the folder's file system.
func (f hostFolder) sources(m mount) (paths []string) {
	for _, own := range f.ours {
		if rest, ok := below(own.source, m.source); ok && own.device == m.device {
			paths = append(paths, filepath.Join(own.target, rest))
		}
	}
	return paths
}

// below returns path as it looks with folder as the root.
func below(folder, path string) (rest string, ok bool) {
	rest, err := filepath.Rel(folder, path)
	return filepath.Join("/", rest), err == nil && filepath.IsLocal(rest)
}

func within(folder, path string) bool {
	_, ok := below(folder, path)
	return ok
}

// sees reports whether the process has the host's folder, or a part of it, among its mounts. That is true of every
// process of the host, and of a pod only through a hostPath volume.
func (p Process) sees(folder string) bool {
	f := newHostFolder(p.root, folder)
	return slices.ContainsFunc(readMounts(p.dir), func(m mount) bool {
		return slices.ContainsFunc(f.sources(m), func(path string) bool { return within(path, f.path) || within(f.path, path) })
	})
}

// mounts reports whether the process has the host's folder mounted at the same path.
func (p Process) mounts(folder string) bool {
	f := newHostFolder(p.root, folder)
	m := p.mountAt(folder)
	return !m.deleted && slices.Contains(f.sources(m), f.path)
}

// Lost reports whether the process has mounted what the folder was before it was deleted or moved away,
// and a restart would help: the folder is back, with every file in it that the process's arguments name.
func (p Process) Lost(folder string) bool {
	m := p.mountAt(folder)
	if m.target == "" || !p.Started.Before(ChangeTime(p.root, folder)) || p.mounts(folder) {
		return false
	}
	sources := newHostFolder(p.root, folder).sources(m)
	ownVolume := strings.Contains(m.source, "/pods/")
	return len(sources) > 0 && !ownVolume && !slices.ContainsFunc(p.values(), func(path string) bool { return within(folder, path) && !p.root.Has(path) })
}

// mountAt returns the topmost mount at target, or the zero mount.
func (p Process) mountAt(target string) (top mount) {
	for _, m := range readMounts(p.dir) {
		if m.target == target {
			top = m
		}
	}
	return top
}

// ChangeTime returns when a folder was last made, moved or written to, or the zero time if it is missing.
func ChangeTime(root layout.Root, folder string) time.Time {
	var stat syscall.Stat_t
	if syscall.Stat(root.Path(folder), &stat) != nil {
		return time.Time{}
	}
	return time.Unix(stat.Ctim.Unix())
}
