package spiretest

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// Host is one SPIRE server and its files.
type Host struct {
	Root    layout.Root
	Domain  spiffeid.TrustDomain
	Address string
	// Metrics is the address of the server's metrics.
	Metrics string
	// CAHash is the --ca-hash of the join line.
	CAHash identity.Digest
	// ClusterCAFile holds a made-up cluster CA. A test may write over it.
	ClusterCAFile string
	Registry      *registry.Registry
	// Env is added to the environment of the server and of commands.
	Env []string
	// Binary is the spirelet-server that runs the server and the commands. Changing it is an upgrade.
	Binary string

	process *exec.Cmd
}

// NewHost runs the `init` of a spirelet-server binary with these extra flags,
// and leaves the server stopped. The flags may have --from. The caller must Close it.
func NewHost(binary string, initFlags ...string) (*Host, error) {
	dir, err := os.MkdirTemp("", "spire") // t.TempDir is too long for a socket's path
	if err != nil {
		return nil, err
	}
	h := &Host{
		Root: layout.Root(dir), Domain: spiffeid.RequireTrustDomainFromString(TrustDomain),
		ClusterCAFile: filepath.Join(dir, "cluster-ca.crt"), Binary: binary,
	}
	if err := h.init(initFlags); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return h, nil
}

func (h *Host) init(flags []string) error {
	spire, err := spireDir()
	if err != nil {
		return err
	}
	dir := string(h.Root)
	h.Env = []string{"SPIRELET_TEST_ROOT=" + dir, "TMPDIR=" + dir, "PATH=" + spire + ":" + os.Getenv("PATH"), "KUBECONFIG=" + filepath.Join(dir, "kubeconfig")}
	for _, address := range []*string{&h.Address, &h.Metrics} {
		if *address, err = freeAddress(); err != nil {
			return err
		}
	}
	if err := writeClusterCA(h.ClusterCAFile); err != nil {
		return err
	}
	args := []string{"init", "--no-start", "--address", h.Address, "--listen", h.Address, "--metrics-address", h.Metrics}
	if !slices.Contains(flags, "--from") {
		args = append(args, "--trust-domain", TrustDomain, "--api-server", APIServer, "--cluster-ca", h.ClusterCAFile)
	}
	if _, err = h.Run(append(args, flags...)...); err != nil {
		return err
	}
	root, err := host.ReadRoot(h.Root)
	if err != nil {
		return err
	}
	h.CAHash = identity.CertDigest(root)
	h.Registry, err = registry.Open(h.Root, h.Domain)
	return err
}

// Start starts a stopped server, and waits until it answers.
func (h *Host) Start(ctx context.Context) error {
	log, err := os.OpenFile(h.Root.Path("log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	process := h.Command("run")
	process.Stdout, process.Stderr = log, log
	process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if err := process.Start(); err != nil {
		return err
	}
	h.process = process

	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := h.Registry.Await(ctx); err != nil {
		return err
	}
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if conn, err := net.Dial("tcp", h.Address); err == nil {
			return conn.Close()
		}
	}
	return fmt.Errorf("waiting for the server to listen: %w", ctx.Err())
}

// Stop stops the server, if it runs.
func (h *Host) Stop() {
	if h.process == nil {
		return
	}
	process := h.process
	h.process = nil
	_ = process.Process.Signal(syscall.SIGTERM) // it may have died
	defer time.AfterFunc(patience, func() { _ = process.Process.Kill() }).Stop()
	_ = process.Wait()
}

// Kill ends the server and its plugins at once, as a crash of its unit does.
func (h *Host) Kill() {
	_ = syscall.Kill(-h.PID(), syscall.SIGKILL) // it may have died
	h.Stop()
}

// Close stops the server and removes its files.
func (h *Host) Close() error {
	h.Registry.Close()
	h.Stop()
	return os.RemoveAll(string(h.Root))
}

// PID returns the process of the running spire-server.
func (h *Host) PID() int { return h.process.Process.Pid }

// Command returns a spirelet-server command that acts on this server.
func (h *Host) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(h.Binary, args...)
	cmd.Env = append(os.Environ(), h.Env...)
	return cmd
}

// Run runs a spirelet-server command, and returns its standard output.
func (h *Host) Run(args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := h.Command(args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("spirelet-server %s: %w\n%s%s", strings.Join(args, " "), err, stdout, &stderr)
	}
	return string(stdout), nil
}

// Discover returns the server as a node sees it.
func (h *Host) Discover(ctx context.Context) (serverconn.Server, error) {
	return serverconn.Discover(ctx, h.Address, h.Domain, []identity.Digest{h.CAHash})
}

// Log returns all that the server has logged.
func (h *Host) Log() string {
	log, _ := os.ReadFile(h.Root.Path("log")) // absent before the first start
	return string(log)
}

func writeClusterCA(path string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:  pkix.Name{CommonName: "kubernetes"},
		NotAfter: time.Now().AddDate(1, 0, 0),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	return os.WriteFile(path, certset.Set{&x509.Certificate{Raw: der}}.PEM(), 0o600)
}
