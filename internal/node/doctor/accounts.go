package doctor

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// accounts are the host's users. Processes count too: a directory's users and a unit's SupplementaryGroups are in no file.
type accounts struct {
	names  map[uint64]string
	groups map[uint64][]uint64 // by user
	runs   map[uint64]bool
}

func readAccounts(root layout.Root) accounts {
	known := accounts{map[uint64]string{}, map[uint64][]uint64{}, map[uint64]bool{}}
	ids := map[string]uint64{}
	for _, fields := range readTable(root.Path("/etc/passwd")) {
		uid, uidErr := strconv.ParseUint(fields[2], 10, 32)
		gid, gidErr := strconv.ParseUint(fields[3], 10, 32)
		if uidErr == nil && gidErr == nil {
			ids[fields[0]], known.names[uid], known.groups[uid] = uid, fields[0], append(known.groups[uid], gid)
		}
	}
	for _, fields := range readTable(root.Path("/etc/group")) {
		gid, err := strconv.ParseUint(fields[2], 10, 32)
		for member := range strings.SplitSeq(fields[3], ",") {
			if uid, ok := ids[member]; ok && err == nil {
				known.groups[uid] = append(known.groups[uid], gid)
			}
		}
	}
	proc, err := procfs.NewFS(root.Path("/proc"))
	if err != nil {
		return known
	}
	all, _ := proc.AllProcs()
	for _, p := range all {
		status, err := p.NewStatus()
		if err != nil || len(status.NSpids) > 1 { // a container has devices of its own
			continue
		}
		uid := status.UIDs[1]
		known.runs[uid], known.groups[uid] = true, slices.Concat(known.groups[uid], status.GIDs[1:2], supplementaryGroups(root, p.PID))
	}
	return known
}

// supplementaryGroups reads the line that procfs leaves out.
func supplementaryGroups(root layout.Root, pid int) (groups []uint64) {
	status, _ := os.ReadFile(root.Path(fmt.Sprint("/proc/", pid, "/status")))
	_, rest, _ := strings.Cut(string(status), "\nGroups:")
	line, _, _ := strings.Cut(rest, "\n")
	for word := range strings.FieldsSeq(line) {
		if gid, err := strconv.ParseUint(word, 10, 32); err == nil {
			groups = append(groups, gid)
		}
	}
	return groups
}

func readTable(path string) (rows [][]string) {
	text, _ := os.ReadFile(path)
	for line := range strings.SplitSeq(string(text), "\n") {
		if fields := strings.Split(line, ":"); len(fields) >= 4 {
			rows = append(rows, fields)
		}
	}
	return rows
}

// holders names the users other than root who have the access. The account tss counts only while it runs something.
func (a accounts) holders(may access) (names []string, idleTSS bool) {
	uids := slices.Clone(may.users)
	for uid, groups := range a.groups {
		if slices.ContainsFunc(groups, func(gid uint64) bool { return slices.Contains(may.groups, gid) }) {
			uids = append(uids, uid)
		}
	}
	slices.Sort(uids)
	for _, uid := range slices.Compact(uids) {
		switch name := a.names[uid]; {
		case uid == 0:
		case name == tssAccount && !a.runs[uid]:
			idleTSS = true
		case name == "":
			names = append(names, fmt.Sprint("UID ", uid))
		default:
			names = append(names, name)
		}
	}
	return names, idleTSS
}
