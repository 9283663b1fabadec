package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/diskowner"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
)

const (
	// The daemon starts before the network does.
	firstMetadataRetry   = 100 * time.Millisecond
	slowestMetadataRetry = 2 * time.Second
	metadataTimeout      = 10 * time.Second
)

var errCopy = errors.New("this disk is a copy of another node's")

// awaitOwnDisk returns nil once the node's files are known to be this machine's.
func (d *daemon) awaitOwnDisk(ctx context.Context, startKubelet func()) error {
	if !prover.IsCloud(d.Config, d.Root) {
		return d.checkTPM(ctx, startKubelet, func(ctx context.Context) (string, error) {
			id, err := prover.TPM(d.Config, d.Root).Describe(ctx)
			return id.EKHash, err
		})
	}
	prover, err := prover.Prover(d.Config, d.Root)
	if err != nil {
		return err
	}
	err = d.checkOwner(ctx, startKubelet, func(ctx context.Context) (string, error) {
		ctx, cancel := context.WithTimeout(ctx, metadataTimeout)
		defer cancel()
		return hostkey.Machine(ctx, prover)
	})
	if errors.Is(err, errCopy) && !d.Once {
		// A restart would not help, so wait until `spirelet join` stops the daemon.
		d.Log.Error("waiting for a join", "error", err, "remedy", hint.Of(err))
		systemd.NotifyStatus("not ready: " + errCopy.Error())
		<-ctx.Done()
		return ctx.Err()
	}
	return err
}

// checkOwner asks which machine this is, once in each boot, and hides the kubelet's
// certificate until it knows. Only the metadata service can tell: no cloud
// promises a DMI value that is unique to a VM and stable for its life.
func (d *daemon) checkOwner(ctx context.Context, startKubelet func(), ask func(context.Context) (string, error)) error {
	record, err := diskowner.Load(d.Root)
	if err != nil {
		return err
	}
	if record.Confirmed(d.Root) {
		return diskowner.RestoreCredential(d.Root)
	}
	if record.Machine != "" {
		if err := diskowner.HideCredential(d.Root); err != nil {
			return err
		}
	}
	startKubelet()
	machine, err := d.awaitMachine(ctx, ask)
	if err != nil {
		return err
	}
	if record.IsOther(machine) {
		err := fmt.Errorf("%w: it was made on %s, and this is %s", errCopy, record.Machine, machine)
		return hint.Wrap(errors.Join(err, diskowner.Discard(d.Root)), "run the line that `spirelet-server join-command` prints")
	}
	if err := diskowner.Claim(d.Root, machine); err != nil {
		d.Log.Warn("the next start will ask the metadata service again", "error", err)
	}
	return diskowner.RestoreCredential(d.Root)
}

func (d *daemon) awaitMachine(ctx context.Context, ask func(context.Context) (string, error)) (string, error) {
	var logged string
	waits := retry.Backoff{First: firstMetadataRetry, Max: slowestMetadataRetry}
	for {
		machine, err := ask(ctx)
		if err == nil {
			return machine, nil
		}
		wait := waits.NextBackOff()
		if wait == waits.Max && err.Error() != logged {
			logged = err.Error()
			d.Log.Warn("the kubelet gets its certificate once the metadata service says which machine this is", "error", err, "remedy", hint.Of(err))
			systemd.NotifyStatus("not ready: waiting for the metadata service")
		}
		if !retry.Sleep(ctx, wait) {
			return "", errors.Join(ctx.Err(), err)
		}
	}
}
