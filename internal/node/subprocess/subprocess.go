// Package subprocess runs the programs that init, join and leave call, such as kubeadm.
package subprocess

import (
	"os/exec"
	"regexp"
	"runtime"
	"sync"
	"syscall"
	"time"
)

// Run runs cmd to its end. The program never outlives this process, since it would race with the next run.
func Run(cmd *exec.Cmd) error {
	// The kernel sends the signal when the starting thread ends, so that thread is kept.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = time.Second
	return cmd.Run()
}

// colourCode is compiled on first use, so that the daemon does not hold it in memory.
var colourCode = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile("\x1b\\[[0-9;]*m") })

// StripColours removes the colours that kubeadm's system verification prints, even into a pipe.
func StripColours(output string) string { return colourCode().ReplaceAllString(output, "") }
