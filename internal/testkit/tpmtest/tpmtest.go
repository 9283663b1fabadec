// Package tpmtest runs a real swtpm for a test, and writes the event logs that firmware would.
package tpmtest

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-tpm/tpm2"
	"github.com/google/go-tpm/tpm2/transport"
)

const patience = 30 * time.Second

// Options describe a TPM other than the usual one.
type Options struct {
	// Banks are the active PCR banks, such as "sha1". By default all are.
	Banks []string
	// StoredEKs stores the RSA-2048 and P-384 EKs at their persistent handles.
	StoredEKs bool
	// LocalCA is a folder for swtpm's own CA, which then certifies the stored EKs.
	LocalCA string
	// Unmeasured leaves every PCR zero.
	Unmeasured bool
	// TPM12 runs a TPM 1.2.
	TPM12 bool
}

// TPM is one swtpm. Its methods fail the test on any error.
type TPM struct {
	// Socket stays the same when the TPM is restarted or replaced.
	Socket string

	t       testing.TB
	options Options
	state   string
	process *exec.Cmd
}

// Start runs a new TPM 2.0 until the test ends, with PCRs 0 to 7 extended to
// the same values at every boot. It skips the test if swtpm is not installed.
func Start(t testing.TB) *TPM {
	t.Helper()
	return StartWith(t, Options{})
}

// StartWith is Start with options.
func StartWith(t testing.TB, options Options) *TPM {
	t.Helper()
	Need(t, "swtpm")
	// t.TempDir holds the test's name, and can be too long for a socket.
	dir, err := os.MkdirTemp("", "swtpm")
	if err != nil {
		t.Fatal(err)
	}
	s := &TPM{Socket: filepath.Join(dir, "sock"), t: t, options: options, state: filepath.Join(dir, "state")}
	t.Cleanup(func() {
		s.Stop()
		s.check(os.RemoveAll(dir))
	})
	s.Replace()
	return s
}

// Need skips the test unless program is installed.
func Need(t testing.TB, program string) {
	t.Helper()
	if _, err := exec.LookPath(program); err != nil {
		t.Skipf("%s is not installed", program)
	}
}

// Stop cuts the power. The socket stays, and refuses connections.
func (s *TPM) Stop() {
	if s.process == nil {
		return
	}
	s.check(s.process.Process.Kill())
	_ = s.process.Wait() // reports the signal
	s.process = nil
}

// Restart boots the same TPM, stopping it first if it runs.
func (s *TPM) Restart() {
	s.t.Helper()
	s.Stop()
	args := []string{
		"socket", "--tpmstate", "dir=" + s.state, "--flags", "not-need-init,startup-clear",
		"--server", "type=unixio,path=" + s.Socket,
		"--ctrl", "type=unixio,path=" + s.Socket + ".ctrl", // where tpm2-tools look for it
	}
	if !s.options.TPM12 {
		args = append(args, "--tpm2")
	}
	var output strings.Builder
	process := exec.Command("swtpm", args...)
	process.Stderr = &output
	process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	s.check(process.Start())
	s.process = process

	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Millisecond) {
		conn, err := net.Dial("unix", s.Socket)
		if err == nil {
			s.check(conn.Close())
			break
		}
		if time.Now().After(deadline) {
			s.Stop()
			s.t.Fatalf("swtpm does not listen: %v\n%s", err, &output)
		}
	}
	if !s.options.Unmeasured && !s.options.TPM12 {
		for pcr := range 8 {
			s.Extend(pcr, fmt.Sprint("firmware ", pcr))
		}
	}
}

// Replace boots another TPM, with other keys, at the same socket.
func (s *TPM) Replace() {
	s.t.Helper()
	s.Stop()
	s.check(os.RemoveAll(s.state))
	s.check(os.Mkdir(s.state, 0o700))
	if s.options.Banks != nil || s.options.StoredEKs || s.options.LocalCA != "" {
		s.manufacture()
	}
	s.Restart()
}

func (s *TPM) manufacture() {
	s.t.Helper()
	Need(s.t, "swtpm_setup")
	args := []string{"--tpm2", "--tpmstate", s.state, "--config", os.DevNull}
	if s.options.LocalCA != "" {
		args[len(args)-1] = s.localCAConfig(s.options.LocalCA)
		args = append(args, "--create-ek-cert")
	}
	if s.options.Banks != nil {
		args = append(args, "--pcr-banks", strings.Join(s.options.Banks, ","))
	}
	if s.options.StoredEKs {
		args = append(args, "--createek")
	}
	if output, err := exec.Command("swtpm_setup", args...).CombinedOutput(); err != nil {
		s.t.Fatalf("swtpm_setup: %v\n%s", err, output)
	}
}

// Freeze makes the TPM hang until Thaw.
func (s *TPM) Freeze() {
	s.check(s.process.Process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(s.process.Process.Pid, nil, syscall.WUNTRACED, nil)
	s.check(err)
}

// Thaw lets a frozen TPM go on.
func (s *TPM) Thaw() { s.check(s.process.Process.Signal(syscall.SIGCONT)) }

// Extend measures event into a PCR of every active bank.
func (s *TPM) Extend(pcr int, event string) {
	s.t.Helper()
	_, err := tpm2.PCREvent{
		PCRHandle: tpm2.AuthHandle{Handle: tpm2.TPMHandle(pcr), Auth: tpm2.PasswordAuth(nil)},
		EventData: tpm2.TPM2BEvent{Buffer: []byte(event)},
	}.Execute(s)
	s.check(err)
}

// Send runs one command on a connection of its own, which makes TPM a go-tpm
// transport. It waits while another client is connected.
func (s *TPM) Send(command []byte) ([]byte, error) {
	conn, err := net.Dial("unix", s.Socket)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	return transport.FromReadWriter(conn).Send(command)
}

func (s *TPM) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("swtpm: %v", err)
	}
}
