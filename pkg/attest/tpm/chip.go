package tpm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
)

const lockPoll = 5 * time.Millisecond

// chip is the TPM while one call holds it.
type chip struct {
	*connection
	runDir   string
	pinnedEK string
	password []byte
	// loaded are the objects and sessions to flush when the call ends.
	loaded []tpm2.TPMHandle
}

// withChip runs work with the TPM locked and open.
//
// A command to a device cannot be interrupted, so the work has a goroutine of
// its own, which keeps the lock. If the caller gives up, it still runs to its
// end or the deadline: a key that took long is saved, and nothing stays loaded.
func withChip[T any](ctx context.Context, p *Prover, work func(*chip) (T, error)) (T, error) {
	var none T
	deadline := time.Now().Add(p.timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()

	isSocket, err := p.findDevice()
	if err != nil {
		return none, err
	}
	lock, err := p.lock(ctx)
	if err != nil {
		return none, err
	}
	var result T
	done := make(chan error, 1)
	go func() {
		err := p.use(isSocket, deadline, func(c *chip) (err error) {
			result, err = work(c)
			return err
		})
		done <- errors.Join(err, lock.Unlock())
	}()
	select {
	case err := <-done:
		if err != nil {
			return none, p.explain(err)
		}
		return result, nil
	case <-ctx.Done():
		return none, p.explain(ctx.Err())
	}
}

// lock excludes other processes, and other calls of this one.
func (p *Prover) lock(ctx context.Context) (*flock.Flock, error) {
	lock := flock.New(filepath.Join(p.config.RunDir, "lock"))
	err := os.MkdirAll(p.config.RunDir, 0o700)
	if err == nil {
		_, err = lock.TryLockContext(ctx, lockPoll)
	}
	if err == nil {
		return lock, nil
	}
	err = fmt.Errorf("taking the lock on the TPM: %w", err)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return nil, hint.Wrap(err, "run as root")
	case errors.Is(err, context.DeadlineExceeded):
		return nil, hint.Wrap(err, "an earlier call still waits for the TPM; `fuser %s` shows its process", lock.Path())
	}
	return nil, err
}

func (p *Prover) use(isSocket bool, deadline time.Time, work func(*chip) error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the TPM's answer cannot be parsed: %v", cause)
		}
	}()
	password, err := readPassword(p.config.EndorsementPasswordFile)
	if err != nil {
		return err
	}
	conn, err := connect(p.config.Device, isSocket, deadline)
	if err != nil {
		return err
	}
	c := &chip{connection: conn, runDir: p.config.RunDir, pinnedEK: p.config.EKType, password: password}
	defer c.release()
	// Never on a device: there the kernel cleans up, and has sessions of its own.
	if isSocket {
		if err := c.flushLeftovers(); err != nil {
			return err
		}
	}
	return work(c)
}

// flushLeftovers frees the slots, as few as three, that a killed process filled.
func (c *chip) flushLeftovers() error {
	for _, kind := range []tpm2.TPMHT{tpm2.TPMHTTransient, tpm2.TPMHTHMACSession} {
		// Asked for HMAC sessions, a TPM lists its loaded policy sessions too.
		handles, err := c.handles(tpm2.TPMHandle(kind) << 24)
		if err != nil {
			return err
		}
		for _, handle := range handles {
			if err := c.flush(handle); err != nil {
				return fmt.Errorf("unloading the leftover handle %#x: %w", handle, err)
			}
		}
	}
	return nil
}

// release reports no error, because the call's result stands either way, and
// the kernel or the next call frees whatever is left.
func (c *chip) release() {
	for _, handle := range c.loaded {
		_ = c.flush(handle)
	}
	_ = c.stream.Close()
}

func (c *chip) flush(handle tpm2.TPMHandle) error {
	_, err := tpm2.FlushContext{FlushHandle: handle}.Execute(c)
	return err
}
