package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/lab"
)

// leaker says when it has leaked, each time it is told to. The goroutines that end must not count.
const leaker = `package main

import (
	"os"
	"sync"
	"syscall"
)

func main() {
	var kept [][]byte
	for told := []byte{0}; ; {
		os.Stdout.WriteString("\n")
		if _, err := os.Stdin.Read(told); err != nil {
			return
		}
		var passing sync.WaitGroup
		passing.Add(500)
		for range 500 {
			go func() { passing.Done(); passing.Wait() }()
		}
		passing.Wait()
		for range 50 {
			go func() { select {} }()
			syscall.Dup(0)
			kept = append(kept, make([]byte, 200<<10))
			for i := range kept[len(kept)-1] {
				kept[len(kept)-1][i] = 1
			}
		}
	}
}
`

func TestALeakOfARealProcessIsMeasured(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	binary := filepath.Join(t.TempDir(), "leaker")
	must(os.WriteFile(binary+".go", []byte(leaker), 0o600))
	if out, err := exec.Command("go", "build", "-o", binary, binary+".go").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	table, err := findGoroutineTable(binary)
	must(err)
	process := exec.CommandContext(t.Context(), binary)
	tell, err := process.StdinPipe()
	must(err)
	stdout, err := process.StdoutPipe()
	must(err)
	must(process.Start())
	t.Cleanup(func() { _ = process.Wait() })
	next := func() usage {
		_, err := bufio.NewReader(stdout).ReadString('\n')
		must(err)
		held, err := measure(process.Process.Pid, table)
		must(err)
		return held
	}

	before := next()
	_, err = tell.Write([]byte{0})
	must(err)
	after := next()
	if after.descriptors != before.descriptors+50 || after.kilobytes < before.kilobytes+9000 || after.goroutines < before.goroutines+50 {
		t.Errorf("it held %+v, and then %+v", before, after)
	}
	must(lab.WaitFor(t.Context(), time.Minute, func(context.Context) error {
		if live, err := table.count(process.Process.Pid); err != nil || live >= before.goroutines+500 {
			return errors.Join(err, fmt.Errorf("%d goroutines count, of which 500 have ended", live))
		}
		return nil
	}))
}
