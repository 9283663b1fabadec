package main

import (
	"debug/dwarf"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/lab"
)

// A program is one of our long-lived processes, by its command line.
type program string

const (
	daemon         program = "spirelet run"
	agentPlugin    program = "spirelet plugin"
	attestorPlugin program = "spirelet-server plugin attestor"
	composerPlugin program = "spirelet-server plugin composer"
	clusterSync    program = "spirelet-server sync"
)

var programs = []program{daemon, agentPlugin, attestorPlugin, composerPlugin, clusterSync}

func (p program) binary() string { return strings.Fields(string(p))[0] }

// find returns the machine's number for the program's process on a host.
func (p program) find(h lab.Host) (int, error) {
	for _, pid := range h.Processes() {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)) // it may have ended
		argv := strings.Split(string(line), "\x00")
		argv[0] = filepath.Base(argv[0])
		if strings.HasPrefix(strings.Join(argv, " "), string(p)+" ") {
			return pid, nil
		}
	}
	return 0, fmt.Errorf("`%s` does not run on %s", p, h)
}

func (p program) signal(h lab.Host, signal syscall.Signal) error {
	pid, err := p.find(h)
	if err != nil {
		return err
	}
	return syscall.Kill(pid, signal)
}

// usage is what a process holds.
type usage struct{ kilobytes, goroutines, descriptors int }

// File pages come and go with the machine's cache, and cannot leak.
var anonymousMemory = regexp.MustCompile(`RssAnon:\s+(\d+) kB`)

func measure(pid int, goroutines goroutineTable) (u usage, err error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	match := anonymousMemory.FindSubmatch(status)
	if match == nil {
		return u, errors.Join(fmt.Errorf("process %d has ended", pid), err)
	}
	if u.kilobytes, err = strconv.Atoi(string(match[1])); err != nil {
		return u, err
	}
	descriptors, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	if err != nil {
		return u, err
	}
	u.descriptors = len(descriptors)
	u.goroutines, err = goroutines.count(pid)
	return u, err
}

// goroutineTable says where a binary's runtime lists its goroutines. Reading
// that as a debugger does spares the plugins a port that only a test would use.
type goroutineTable struct{ address, statusOffset uint64 }

// The runtime keeps goroutines that have ended, with this status.
const goroutineDead = 6

func findGoroutineTable(binary string) (goroutineTable, error) {
	file, err := elf.Open(binary)
	if err != nil {
		return goroutineTable{}, err
	}
	defer file.Close()
	symbols, err := file.Symbols()
	i := slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == "runtime.allgs" })
	if i < 0 {
		return goroutineTable{}, hint.Wrap(errors.Join(fmt.Errorf("%s has no runtime.allgs", binary), err), "`make soak` builds it with symbols")
	}
	types, err := file.DWARF()
	if err != nil {
		return goroutineTable{}, err
	}
	inGoroutine := false
	for entries := types.Reader(); ; {
		entry, err := entries.Next()
		if entry == nil {
			return goroutineTable{}, errors.Join(fmt.Errorf("%s does not describe runtime.g", binary), err)
		}
		name := entry.Val(dwarf.AttrName)
		if entry.Tag == dwarf.TagStructType {
			inGoroutine = name == "runtime.g"
		}
		if offset, ok := entry.Val(dwarf.AttrDataMemberLoc).(int64); ok && inGoroutine && name == "atomicstatus" {
			return goroutineTable{symbols[i].Value, uint64(offset)}, nil
		}
	}
}

func (t goroutineTable) count(pid int) (live int, err error) {
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return 0, err
	}
	defer memory.Close()
	word := func(address uint64) uint64 {
		var bytes [8]byte
		if err == nil {
			_, err = memory.ReadAt(bytes[:], int64(address))
		}
		return binary.LittleEndian.Uint64(bytes[:])
	}
	first, length := word(t.address), word(t.address+8)
	for i := uint64(0); i < length && err == nil; i++ {
		if uint32(word(word(first+8*i)+t.statusOffset)) != goroutineDead {
			live++
		}
	}
	return live, err
}
