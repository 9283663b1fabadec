package kubetest

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/spirelet/spirelet/internal/lab"
)

// Version returns the version of Kubernetes that the tests run, as in the lab.
func Version() string { return cmp.Or(os.Getenv("SPIRELET_LAB_KUBERNETES"), lab.DefaultKubernetes) }

// Program finds a program that the lab has downloaded, or skips the test.
func Program(t testing.TB, name string) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	must(t, err)
	layer := "etcd-*"
	if strings.HasPrefix(name, "kube") {
		layer = "kubernetes-" + Version()
	}
	paths, _ := filepath.Glob(filepath.Join(cache, "spirelet", "lab", layer, "usr", "bin", name))
	if len(paths) == 0 {
		t.Skipf("needs %s: run `make demo` once", name)
	}
	return paths[len(paths)-1]
}

// Run starts such a program, and kills it at stop or when the test ends. A test
// that fails shows the end of the program's log.
func Run(t testing.TB, name string, args ...string) (stop func()) {
	t.Helper()
	cmd := exec.Command(Program(t, name), args...)
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(t, cmd.Start())
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Kill() // it may have died
		_ = cmd.Wait()
	})
	t.Cleanup(func() {
		stop()
		if text, _ := os.ReadFile(log.Name()); t.Failed() {
			t.Logf("the log of %s ends:\n%s", name, text[max(0, len(text)-1500):])
		}
	})
	return stop
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
