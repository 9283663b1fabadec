package tpm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-tpm/tpm2"
	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

func impatient(p *Prover) *Prover {
	hasty := *p
	hasty.timeout = 500 * time.Millisecond
	return &hasty
}

func TestNewOpensNothing(t *testing.T) {
	p := proverAt(t, filepath.Join(t.TempDir(), "absent"))
	if _, err := os.Stat(p.config.RunDir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the run folder: %v", err)
	}
}

// The verifier runs between a prover's two calls, so these also interleave.
func TestProversShareOneTPM(t *testing.T) {
	sw := tpmtest.Start(t)
	config := proverAt(t, sw.Socket).config
	var provers sync.WaitGroup
	for range 8 {
		provers.Go(func() {
			for range 3 {
				if _, err := exchange(t.Context(), New(config)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	provers.Wait()
	wantNothingLoaded(t, sw)
}

func TestWaitingForTheLockCanBeCancelled(t *testing.T) {
	r := newRelay(t, tpmtest.Start(t))
	p := proverAt(t, r.socket)
	lock, err := p.lock(t.Context())
	check(t, err)

	wantFault(t, impatient(p), "taking the lock", "an earlier call")
	ctx, cancel := context.WithCancel(t.Context())
	go cancel()
	if _, err := p.Identify(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	if sent := r.take(); len(sent) > 0 {
		t.Errorf("sent %v without the lock", sent)
	}
	check(t, lock.Unlock())
	mustAttest(t, p)
}

func TestACancelledCallStillSavesItsKeys(t *testing.T) {
	r := newRelay(t, tpmtest.Start(t))
	p := proverAt(t, r.socket)
	ctx, cancel := context.WithCancel(t.Context())
	returned := make(chan struct{})
	r.inject(func(code tpm2.TPMCC, _ []byte) []byte {
		if code == tpm2.TPMCCCreatePrimary {
			cancel()
			<-returned
		}
		return nil
	})
	_, err := p.Identify(ctx)
	close(returned)
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	mustAttest(t, p)
	if n := r.take()[tpm2.TPMCCCreatePrimary]; n != 2 {
		t.Errorf("created %d keys, want 2", n)
	}
}

func TestAHangingSocketTimesOutAndWorksOnceItAnswers(t *testing.T) {
	sw := tpmtest.Start(t)
	p := proverAt(t, sw.Socket)
	sw.Freeze()
	wantFault(t, impatient(p), "did not answer in time", "dmesg", context.DeadlineExceeded)
	lock, err := p.lock(t.Context())
	check(t, err)
	check(t, lock.Unlock())
	sw.Thaw()
	mustAttest(t, p)
}

// characterDevice returns a raw pseudo-terminal that leads to the TPM.
func characterDevice(t *testing.T, sw *tpmtest.TPM) string {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	if err != nil {
		t.Skipf("no pseudo-terminal: %v", err)
	}
	fd := int(master.Fd())
	check(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	check(t, err)
	raw := unix.Termios{Cflag: unix.CS8 | unix.CREAD}
	raw.Cc[unix.VMIN] = 1
	check(t, unix.IoctlSetTermios(fd, unix.TCSETS, &raw))
	// The master reads only while the other end is open.
	device, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { _ = device.Close() })
	go (&relay{seen: map[tpm2.TPMCC]int{}}).serve(master, sw)
	return device.Name()
}

func TestAHangingDeviceTimesOutAndWorksOnceItAnswers(t *testing.T) {
	sw := tpmtest.Start(t)
	p := proverAt(t, characterDevice(t, sw))
	sw.Freeze()
	wantFault(t, impatient(p), "did not answer in time", "dmesg")
	wantFault(t, impatient(p), "taking the lock", "an earlier call")
	sw.Thaw()
	mustAttest(t, p)
	wantNothingLoaded(t, sw)
}

func TestOthersObjectsOnADeviceStayLoaded(t *testing.T) {
	sw := tpmtest.Start(t)
	theirs := createPrimary(t, sw, tpm2.TPMRHOwner, tpm2.ECCSRKTemplate)
	mustAttest(t, proverAt(t, characterDevice(t, sw)))
	if left := handles(t, sw, tpm2.TPMHTTransient); len(left) != 1 || left[0] != theirs.Handle {
		t.Errorf("loaded: %#x, want %#x", left, theirs.Handle)
	}
}

func TestASocketWithEverySlotLeakedRecovers(t *testing.T) {
	sw := tpmtest.Start(t)
	for range 3 {
		createPrimary(t, sw, tpm2.TPMRHOwner, tpmwire.AKTemplate())
		_, _, err := tpm2.PolicySession(sw, tpm2.TPMAlgSHA256, nonceSize)
		check(t, err)
	}
	mustAttest(t, proverAt(t, sw.Socket))
	wantNothingLoaded(t, sw)
}

func TestAnExchangeCutAtAnyCommandLeaksNothingForGood(t *testing.T) {
	sw := tpmtest.Start(t)
	r := newRelay(t, sw)
	p := proverAt(t, r.socket)
	want := mustAttest(t, p).Machine
	for cut, reached := 1, true; reached; cut++ {
		left := cut
		r.inject(func(tpm2.TPMCC, []byte) []byte {
			if left--; left == 0 {
				return hangUp
			}
			return nil
		})
		// A cut among the last flushes fails nothing.
		if facts, err := exchange(t.Context(), p); err == nil && facts.Machine != want {
			t.Fatalf("cut at command %d: attested as %v", cut, facts.Machine)
		}
		r.inject(nil)
		reached = left <= 0
		mustAttest(t, p)
		wantNothingLoaded(t, sw)
	}
}

func TestABusyTPMIsAskedAgain(t *testing.T) {
	r := newRelay(t, tpmtest.Start(t))
	p := proverAt(t, r.socket)
	answers, sent := [][]byte{failure(tpm2.TPMRCRetry), failure(tpm2.TPMRCYielded), failure(tpm2.TPMRCTesting), nil}, -1
	r.inject(func(tpm2.TPMCC, []byte) []byte {
		sent++
		return answers[sent%len(answers)]
	})
	mustAttest(t, p)

	r.inject(func(tpm2.TPMCC, []byte) []byte { return failure(tpm2.TPMRCTesting) })
	if _, err := impatient(p).Identify(t.Context()); !isAny(err, tpm2.TPMRCTesting, context.DeadlineExceeded) {
		t.Errorf("a TPM that stays busy: got %v", err)
	}
}

func TestAnUnusableTPMSaysWhy(t *testing.T) {
	t.Run("no TPM", func(t *testing.T) {
		wantFault(t, proverAt(t, filepath.Join(t.TempDir(), "tpmrm0")), "no TPM", "firmware")
	})
	t.Run("no device configured", func(t *testing.T) {
		wantFault(t, proverAt(t, ""), "needs both Device and RunDir", "")
	})
	t.Run("an ordinary file, which stays as it is", func(t *testing.T) {
		file := writeFile(t, filepath.Join(t.TempDir(), "notes"), "precious")
		wantFault(t, proverAt(t, file), "neither a character device nor a socket", "tpm.device")
		if content, err := os.ReadFile(file); err != nil || string(content) != "precious" {
			t.Errorf("the file holds %q, %v", content, err)
		}
	})
	t.Run("a TPM 1.2 that the kernel knows", func(t *testing.T) {
		p := proverAt(t, filepath.Join(t.TempDir(), "tpmrm0"))
		writeFile(t, filepath.Join(p.sysfs, "tpm0", "tpm_version_major"), "1\n")
		wantFault(t, p, "TPM 1.2", "needs a TPM 2.0")
	})
	t.Run("a TPM 1.2 that answers", func(t *testing.T) {
		sw := tpmtest.StartWith(t, tpmtest.Options{TPM12: true})
		wantFault(t, proverAt(t, sw.Socket), "TPM 1.2", "needs a TPM 2.0")
	})
	t.Run("another service's socket", func(t *testing.T) {
		r := newRelay(t, tpmtest.Start(t))
		r.inject(func(tpm2.TPMCC, []byte) []byte { return []byte("HTTP/1.1 400 Bad Request\r\n\r\n") })
		wantFault(t, proverAt(t, r.socket), "not a TPM's", "")
	})
	t.Run("no permission", func(t *testing.T) {
		sw := tpmtest.Start(t)
		p := proverAt(t, sw.Socket)
		check(t, os.Chmod(sw.Socket, 0))
		_, err := p.Identify(t.Context())
		if os.Geteuid() == 0 { // whom no file mode stops
			err = p.explain(&net.OpError{Op: "dial", Net: "unix", Err: os.NewSyscallError("connect", syscall.EACCES)})
		}
		if !errors.Is(err, fs.ErrPermission) || !strings.Contains(hint.Of(err), "run as root") {
			t.Errorf("got %v (hint %q)", err, hint.Of(err))
		}
	})
}

func TestAPanicFailsOnlyItsCall(t *testing.T) {
	p := proverAt(t, tpmtest.Start(t).Socket)
	_, err := withChip(t.Context(), p, func(*chip) (int, error) { panic("bad tag") })
	if err == nil || !strings.Contains(err.Error(), "bad tag") {
		t.Errorf("got %v", err)
	}
	mustAttest(t, p)
}
