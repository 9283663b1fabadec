package sink_test

import (
	"bufio"
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
)

func TestAWriterKilledAtAnyPointLeavesAWholeFileAndAtMostOneLeftover(t *testing.T) {
	const rootVariable = "SINK_TEST_WRITER_ROOT"
	contents := [][]byte{bytes.Repeat([]byte("old "), 50_000), bytes.Repeat([]byte("new "), 60_000)}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	if root := os.Getenv(rootVariable); root != "" {
		files := sink.New(layout.Root(root))
		for i := 0; ; i++ {
			check(files.Put(layout.KubeletClientFile, contents[i%2]))
			fmt.Println("written")
		}
	}

	root, random := layout.Root(t.TempDir()), rand.New(rand.NewPCG(1, 1))
	// It goes on until enough kills have hit the middle of a write.
	for cutShort := 0; cutShort < 10; {
		writer := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		writer.Env = append(os.Environ(), rootVariable+"="+string(root))
		out, err := writer.StdoutPipe()
		check(err)
		check(writer.Start())
		if line, _ := bufio.NewReader(out).ReadString('\n'); line != "written\n" {
			t.Fatalf("the writer said %q", line)
		}
		time.Sleep(time.Duration(random.Int64N(int64(3 * time.Millisecond))))
		check(writer.Process.Kill())
		_ = writer.Wait() // it was killed

		got, err := os.ReadFile(root.Path(layout.KubeletClientFile))
		check(err)
		if !bytes.Equal(got, contents[0]) && !bytes.Equal(got, contents[1]) {
			t.Fatalf("the file has %d bytes, and is neither the old nor the new", len(got))
		}
		entries, err := os.ReadDir(root.Path(layout.KubeletDir))
		check(err)
		if len(entries) > 2 {
			t.Fatalf("the folder holds %v", entries)
		}
		cutShort += len(entries) - 1
	}
}
