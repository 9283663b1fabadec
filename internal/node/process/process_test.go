package process

import (
	"bufio"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"
)

func TestAProcessIsSeenAsItIsAndKilledIfItIgnoresSIGTERM(t *testing.T) {
	const script = "trap '' TERM; echo ready; read line"
	before := time.Now()
	cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
	_, _ = cmd.StdinPipe()
	stdout, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		t.Fatal(err)
	}
	all := list("")
	p := all[slices.IndexFunc(all, func(p Process) bool { return p.PID == cmd.Process.Pid })]
	p.describe()
	if p.Started.Before(before.Add(-time.Minute)) || p.Started.After(time.Now()) || p.Args[2] != script || p.Contained || !p.mounts("/") || !p.sees(t.TempDir()) || !p.sharesNetwork() {
		t.Errorf("started at %v: got %+v", before, p)
	}

	earlier := p
	earlier.startTick--
	if err := earlier.End(t.Context(), time.Millisecond); err != nil || !p.Alive() {
		t.Fatalf("a process that only had the same PID was ended: %v", err)
	}
	if err := p.End(t.Context(), 500*time.Millisecond); err != nil {
		t.Fatal(err)
	}
	_ = cmd.Wait()
	if signal := cmd.ProcessState.Sys().(syscall.WaitStatus).Signal(); signal != syscall.SIGKILL {
		t.Errorf("it ended by %v", signal)
	}
}

func TestCommandLineReadsARealProcess(t *testing.T) {
	if args, err := CommandLine(os.Getpid()); err != nil || !slices.Equal(args, os.Args) {
		t.Errorf("got %q, %v", args, err)
	}
}
