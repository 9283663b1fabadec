package output

import (
	"context"
	"strconv"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/process"
)

// answerGrace lets systemd end a command that has timed out, and say so.
const answerGrace = 2*systemd.KillGrace + 5*time.Second

// RunReload carries out the output's reload action, within its timeout. A program
// that does not run needs none: it reads the new files when it starts.
//
// systemd runs the reload. A child of the daemon would be confined by its
// sandbox, and would get the node's SVIDs from the agent.
func RunReload(ctx context.Context, output config.Output) error {
	action := *output.Reload
	command, timeout := action.Command, action.Timeout
	if action.Process != "" {
		found := readers("/", output)
		if len(found) == 0 {
			return nil
		}
		var pids []string
		for _, p := range found {
			pids = append(pids, strconv.Itoa(p.PID))
		}
		command = kill(action.Signal, pids)
	}
	if command != nil {
		timeout += answerGrace
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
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

// readers returns the processes that the output's reload signals. The name
// alone would also match another cluster's API server in a pod.
func readers(root layout.Root, output config.Output) []process.Process {
	return process.Readers(root, output.Reload.Process, output.Folder, output.Paths())
}

// kill returns a command that uses the shell's own kill, which every host has.
// A process that has ended is no failure: each retry would signal the others again.
func kill(signal syscall.Signal, pids []string) []string {
	const script = `signal=$1; shift; for pid; do kill "-$signal" "$pid" || [ ! -e "/proc/$pid" ] || exit; done`
	return append([]string{"/bin/sh", "-c", script, "kill", strconv.Itoa(int(signal))}, pids...)
}
