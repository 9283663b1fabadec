package daemon

import (
	"context"
	"errors"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/diskowner"
)

const (
	// quickTPM is how long the kubelet's start waits for the TPM, before it starts without its certificate.
	quickTPM = 2 * time.Second
	// deadTPM is how long a TPM may fail before the firmware's UUID decides in its place.
	deadTPM = 30 * time.Second
)

// checkTPM asks for the TPM's endorsement key, once in each boot. With another key it deletes the
// certificates, and goes on: a copy of the disk and a new motherboard look the same, and only
// the server knows which it is.
func (d *daemon) checkTPM(ctx context.Context, startKubelet func(), ask func(context.Context) (string, error)) error {
	record, err := diskowner.Load(d.Root)
	if err != nil {
		return err
	}
	if record.Confirmed(d.Root) {
		return diskowner.RestoreCredential(d.Root)
	}
	type answer struct {
		ek  string
		err error
	}
	answers := make(chan answer, 1)
	go func() {
		ek, err := d.awaitEK(ctx, record, ask)
		answers <- answer{ek, err}
	}()
	var got answer
	select {
	case got = <-answers:
	case <-time.After(quickTPM):
		if record.EK != "" {
			if err := diskowner.HideCredential(d.Root); err != nil {
				return err
			}
		}
		startKubelet()
		got = <-answers
	}

	switch {
	case got.err != nil && ctx.Err() != nil:
		return errors.Join(ctx.Err(), got.err)
	case got.err != nil:
		d.Log.Warn("the TPM does not answer, and the certificates are taken to be this machine's", "error", got.err)
		if record.EK != "" {
			_ = record.Confirm(d.Root) // without it, the next daemon of this boot waits for the TPM again
		}
		return diskowner.RestoreCredential(d.Root)
	case record.EK != "" && record.EK != got.ek:
		d.Log.Warn("deleting the certificates of another machine: this disk is a copy, or the TPM is new", "theirs", record.EK, "ours", got.ek)
		if err := diskowner.DiscardCertificates(d.Root); err != nil {
			return err
		}
	}
	if err := diskowner.ClaimForTPM(d.Root, got.ek); err != nil {
		d.Log.Warn("the next start will ask the TPM again", "error", err)
	}
	return diskowner.RestoreCredential(d.Root)
}

// awaitEK gives up only if nothing suggests that this is another machine.
func (d *daemon) awaitEK(ctx context.Context, record diskowner.Record, ask func(context.Context) (string, error)) (ek string, err error) {
	start, logged := time.Now(), false
	err = retry.Poll(ctx, retry.Backoff{First: 100 * time.Millisecond, Max: 2 * time.Second}, func() (err error) {
		ek, err = ask(ctx)
		waited := time.Since(start)
		if err == nil || record.EK == "" || waited >= deadTPM && record.SameBoard(d.Root) {
			return retry.Permanent(err)
		}
		if waited >= quickTPM && !logged {
			logged = true
			d.Log.Warn("the kubelet gets its certificate once the TPM says which machine this is", "error", err, "remedy", hint.Of(err))
			systemd.NotifyStatus("not ready: waiting for the TPM")
		}
		return err
	})
	return ek, err
}
