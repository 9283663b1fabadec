package process

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
)

const kubeletProgram = "kubelet"

// MainPID asks the systemd of a root for a service's main process. A test's root has no systemd, so processtest replaces it.
var MainPID = func(_ layout.Root, unit string) (int, error) {
	return systemd.MainPID(context.Background(), unit)
}

// Kubelet returns the process of the kubelet's unit, or the zero Process.
func Kubelet(root layout.Root) (Process, error) {
	found := candidates(root, kubeletProgram)
	if len(found) == 0 {
		return Process{}, nil
	}
	main, err := MainPID(root, layout.KubeletUnit)
	if i := slices.IndexFunc(found, func(p Process) bool { return p.isMain(main) }); i >= 0 {
		return found[i], nil
	}
	return Process{}, err
}

// Find returns the processes of a program that systemd runs as root, or the kubelet as a static pod.
// Anyone can choose a name and flags, and any pod can be root, so those only narrow the search.
// With an error, it cannot tell whether the program runs.
func Find(root layout.Root, program string) (found []Process, err error) {
	mains := map[string]int{"": 0}
	readPods := sync.OnceValues(func() (staticPods, error) { return readStaticPods(root) })
	for _, p := range candidates(root, program) {
		unit := p.Service()
		if _, asked := mains[unit]; !asked && p.ofRoot {
			var unitErr error
			mains[unit], unitErr = MainPID(root, unit)
			err = errors.Join(err, unitErr)
		}
		if p.isMain(mains[unit]) {
			p.Contained = false
			found = append(found, p)
			continue
		}
		pods, podsErr := readPods()
		if args, ok := pods.argsOf(p); ok {
			p.Args = args
			found = append(found, p)
		} else if !errors.Is(err, podsErr) {
			err = errors.Join(err, podsErr)
		}
	}
	if len(found) > 0 || err == nil {
		return found, nil
	}
	return nil, fmt.Errorf("cannot tell whether %s runs: %w", program, err)
}

// isMain reports whether p is a unit's main process, or the child of a script that is. A container cannot pass for such
// a child: its parent is a shim, which detaches from the process that started it.
func (p Process) isMain(main int) bool {
	if main == 0 || !p.ofRoot {
		return false
	}
	return p.PID == main || p.parent == main && !hasName(p.root, main, p.name)
}

// Mounting returns the containers of a program that have the host's folder mounted, and those that have lost it. It
// counts only containers that run as root on the host's network. Their arguments must not be trusted.
func Mounting(root layout.Root, program, folder string) (current, lost []Process) {
	for _, p := range candidates(root, program) {
		switch {
		case !p.ofRoot || !p.sharesNetwork() || p.nested && !p.Contained:
		case p.mounts(folder):
			current = append(current, p)
		case p.Lost(folder):
			lost = append(lost, p)
		}
	}
	return current, lost
}

// Readers returns the processes of a program, of any user and in any pod, whose arguments name one of the files. Each
// must see the host's folder, or have lost it. Their arguments must not be trusted.
func Readers(root layout.Root, program, folder string, files []string) (found []Process) {
	for _, p := range list(root) {
		if p.Args, _ = readArgs(p.dir); p.runs(program) && p.describe() && p.names(files) && (p.sees(folder) || p.Lost(folder)) {
			found = append(found, p)
		}
	}
	return found
}

// WithSameName returns the processes that have p's program name. Any process can choose its name.
func (p Process) WithSameName() []Process { return candidates(p.root, filepath.Base(p.Args[0])) }

// candidates returns the processes whose name is program.
func candidates(root layout.Root, program string) (found []Process) {
	for _, p := range list(root) {
		// The kernel's short name goes first: a process that hangs can block a read of its arguments.
		if hasName(root, p.PID, program) && p.describe() && p.runs(program) {
			found = append(found, p)
		}
	}
	return found
}
