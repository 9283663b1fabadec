package lab

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
)

// run runs a program on the machine and returns its standard output.
func run(ctx context.Context, name string, args ...string) (string, error) {
	return output(exec.CommandContext(ctx, name, args...), append([]string{name}, args...))
}

// output runs cmd, which must have a context, and returns its standard output
// without the final newline, also when it fails. The error holds all it wrote.
func output(cmd *exec.Cmd, argv []string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	// Cancelling must end the command's children too, and a download must not outlive a crash.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = 5 * time.Second
	err := cmd.Run()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", strings.Join(argv, " "), err, lastLines(stdout.String()+stderr.String(), 40))
	}
	return strings.TrimSuffix(stdout.String(), "\n"), err
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}

// WaitFor calls check until it returns nil. When the time is up, the error
// holds check's last one.
func WaitFor(ctx context.Context, timeout time.Duration, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var last error
	// Checks start programs, so a long wait must not take the CPU from what it waits for.
	err := retry.Poll(ctx, retry.Backoff{First: 50 * time.Millisecond, Max: time.Second}, func() error {
		err := check(ctx)
		if last == nil || ctx.Err() == nil { // a check that the deadline cut short hides the cause
			last = err
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("%w (limit %s): %w", ctx.Err(), timeout, last)
	}
	return nil
}
