// Package spiretest runs a real SPIRE server with our plugins, for tests and
// benchmarks. It needs no root: the server lives under a layout.Root, and
// listens on loopback.
package spiretest

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/node/serverconn"
)

const (
	// TrustDomain is that of every test server.
	TrustDomain = "test.example"
	// APIServer is in every grant, unless Start is given --api-server. Nothing listens there.
	APIServer = "https://127.0.0.1:1"

	patience = 90 * time.Second
)

// Server is a Host whose methods fail the test on any error.
type Server struct {
	*Host
	t testing.TB
}

// Start runs `spirelet-server init` with these extra flags, and the server
// until the test ends. It skips the test if SPIRE has not been built.
func Start(t testing.TB, initFlags ...string) *Server {
	t.Helper()
	s := Init(t, initFlags...)
	s.Start()
	return s
}

// Init is Start, but leaves the server stopped.
func Init(t testing.TB, initFlags ...string) *Server {
	t.Helper()
	Dir(t) // or the test is skipped
	return InitWith(t, Binary(t), initFlags...)
}

// InitWith is Init for another spirelet-server, such as [ReleasedBinary].
func InitWith(t testing.TB, binary string, initFlags ...string) *Server {
	t.Helper()
	host, err := NewHost(binary, initFlags...)
	s := &Server{host, t}
	s.check(err)
	t.Cleanup(func() {
		s.Stop()
		if t.Failed() {
			log := s.Log()
			t.Logf("the server's log ends:\n%s", log[max(0, len(log)-8000):])
		}
		s.check(s.Close())
	})
	return s
}

// Start starts a stopped server, and waits until it answers.
func (s *Server) Start() {
	s.t.Helper()
	s.check(s.Host.Start(context.Background()))
}

// Must runs a spirelet-server command that must succeed, and returns its standard output.
func (s *Server) Must(args ...string) string {
	s.t.Helper()
	stdout, err := s.Run(args...)
	s.check(err)
	return stdout
}

// MustFail runs a command that must fail, and print each of these texts.
func (s *Server) MustFail(args []string, texts ...string) {
	s.t.Helper()
	output, err := s.Command(args...).CombinedOutput()
	if err == nil {
		s.t.Fatalf("spirelet-server %s succeeded:\n%s", strings.Join(args, " "), output)
	}
	for _, text := range texts {
		if !strings.Contains(string(output), text) {
			s.t.Fatalf("spirelet-server %s did not say %q:\n%s", strings.Join(args, " "), text, output)
		}
	}
}

// Discover returns the server as a node sees it.
func (s *Server) Discover() serverconn.Server {
	s.t.Helper()
	server, err := s.Host.Discover(context.Background())
	s.check(err)
	return server
}

func (s *Server) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// Eventually waits until done returns true.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// Dir returns the folder with spire-agent and spire-server. It skips the test
// if tools/spire.sh has not built them.
func Dir(t testing.TB) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	if err != nil {
		t.Skip(err)
	}
	if built, _ := filepath.Glob(filepath.Join(cache, "spirelet", "spire-*", "LICENSE")); len(built) == 0 {
		t.Skip("needs SPIRE: run tools/spire.sh")
	}
	dir, err := spireDir()
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

// Binary returns the path of a spirelet-server that is built from this source.
func Binary(t testing.TB) string {
	t.Helper()
	path, err := serverBinary()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// ReleaseDir returns the folder with the last release's debs. It builds them if they are not cached.
func ReleaseDir(t testing.TB) string {
	t.Helper()
	dir, err := releaseDir()
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

// ReleasedBinary returns the path of the last release's spirelet-server, which runs its own SPIRE.
func ReleasedBinary(t testing.TB) string {
	t.Helper()
	return filepath.Join(ReleaseDir(t), "usr", "bin", "spirelet-server")
}

var (
	moduleDir = sync.OnceValues(func() (string, error) { return output("go", "list", "-m", "-f", "{{.Dir}}") })

	spireDir   = sync.OnceValues(func() (string, error) { return runTool("spire.sh") })
	releaseDir = sync.OnceValues(func() (string, error) { return runTool("previous-release.sh") })

	// The binary stays in the cache, so the tests of several packages link it once.
	serverBinary = sync.OnceValues(func() (string, error) {
		cache, err := os.UserCacheDir()
		if err != nil {
			return "", err
		}
		const pkg = "github.com/spirelet/spirelet/cmd/server"
		module, err := moduleDir()
		if err != nil {
			return "", err
		}
		// go test reuses a result until a folder that the test has read changes.
		for _, source := range []string{"cmd", "deploy", "internal", "pkg"} {
			if err := filepath.WalkDir(filepath.Join(module, source), func(_ string, _ fs.DirEntry, err error) error { return err }); err != nil {
				return "", err
			}
		}
		dir := filepath.Join(cache, "spirelet", "test", strings.ReplaceAll(module, "/", "-"))
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return "", err
		}
		path := filepath.Join(dir, "spirelet-server")
		_, err = output("flock", dir, "go", "build", "-o", path, pkg)
		return path, err
	})
)

func runTool(script string) (string, error) {
	module, err := moduleDir()
	if err != nil {
		return "", err
	}
	return output(filepath.Join(module, "tools", script))
}

func output(program string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command(program, args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", cmd, err, &stderr)
	}
	return strings.TrimSpace(string(stdout)), nil
}
