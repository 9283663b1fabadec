// Package reload tells a program that its credentials have changed. systemd
// does the deed: a process of ours would be confined by the daemon's sandbox,
// and would get the node's SVIDs from the agent.
package reload

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/config"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/systemd"
)

// answerGrace lets systemd end a command that has timed out, and say so.
const answerGrace = 2*systemd.KillGrace + 5*time.Second

// Run carries out the output's reload action, within its timeout. A program
// that does not run needs none: it reads the new files when it starts.
func Run(ctx context.Context, output config.Output) error {
	action := *output.Reload
	command, patience := action.Command, action.Timeout
	if action.Process != "" {
		pids, err := readers("/proc", action.Process, output.Paths())
		if err != nil || len(pids) == 0 {
			return err
		}
		// The shell's own kill is on every host. The script is fixed, and the rest are numbers.
		command = append([]string{"/bin/sh", "-c", `kill "$@"`, "kill", "-" + strconv.Itoa(int(action.Signal))}, pids...)
	}
	if command != nil {
		patience += answerGrace
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := systemd.Connect(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	switch {
	case command != nil:
		return conn.Run(ctx, layout.ReloadUnit(output.Name), command, action.Timeout)
	case action.Signal != 0:
		return conn.Signal(ctx, action.Unit, action.Signal)
	default:
		return conn.ReloadOrTryRestart(ctx, action.Unit)
	}
}

// readers returns the processes of a program whose arguments name one of the
// files. The name alone would also match another cluster's API server in a pod.
func readers(proc, program string, files []string) (pids []string, err error) {
	entries, err := os.ReadDir(proc)
	for _, entry := range entries {
		if _, err := strconv.ParseUint(entry.Name(), 10, 32); err != nil {
			continue
		}
		line, _ := os.ReadFile(filepath.Join(proc, entry.Name(), "cmdline")) // it may have ended
		words := strings.Split(string(line), "\x00")
		if filepath.Base(words[0]) == program && slices.ContainsFunc(words[1:], func(word string) bool {
			_, value, _ := strings.Cut(word, "=")
			return slices.Contains(files, word) || slices.Contains(files, value)
		}) {
			pids = append(pids, entry.Name())
		}
	}
	return pids, err
}
