package daemon

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/diskowner"
)

var nodeFiles = []string{layout.KubeletClientFile, layout.KubeletServingFile, layout.KubeProxyClientFile, layout.CredentialFile("backup"), layout.StateFile}

// joinedOn returns the daemon of a node that joined on machine.
func joinedOn(t *testing.T, machine string) *daemon {
	t.Helper()
	d := &daemon{Options: Options{Root: layout.Root(t.TempDir()), Log: slog.New(slog.DiscardHandler)}}
	if err := d.checkOwner(t.Context(), func() {}, is(machine)); err != nil {
		t.Fatal(err)
	}
	for _, path := range nodeFiles {
		if _, err := atomicfile.Ensure(d.Root.Path(path), []byte(machine), 0o600, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	return d
}

func (d *daemon) reboot(t *testing.T) {
	t.Helper()
	if err := os.RemoveAll(d.Root.Path(layout.RunDir)); err != nil {
		t.Fatal(err)
	}
}

func is(machine string) func(context.Context) (string, error) {
	return func(context.Context) (string, error) { return machine, nil }
}

func silent(context.Context) (string, error) { return "", errors.New("network is unreachable") }

func (d *daemon) has(path string) bool {
	_, err := os.Stat(d.Root.Path(path))
	return err == nil
}

func TestACopyOfADiskNeverGetsToUseItsCertificates(t *testing.T) {
	d, started := joinedOn(t, "aws/a"), false
	d.reboot(t)
	for range 2 { // it stays a copy when the daemon restarts
		err := d.checkOwner(t.Context(), func() {
			if started = true; d.has(layout.KubeletClientFile) {
				t.Error("the kubelet starts on the other node's certificate")
			}
		}, is("aws/b"))
		if record, _ := diskowner.Load(d.Root); !errors.Is(err, errCopy) || !started || !record.IsOther("aws/b") {
			t.Fatalf("got %v; the kubelet started: %t", err, started)
		}
	}
	if err := diskowner.RestoreCredential(d.Root); err != nil {
		t.Fatal(err)
	}
	for _, path := range nodeFiles {
		if d.has(path) {
			t.Errorf("%s is left", path)
		}
	}
}

func TestARebootedNodeGetsItsCertificateBackWhenTheMetadataServiceAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := joinedOn(t, "aws/a")
		d.reboot(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if err := d.checkOwner(ctx, func() {}, silent); err == nil || d.has(layout.KubeletClientFile) {
			t.Fatalf("with no answer: got %v, or the certificate", err)
		}
		if err := d.checkOwner(t.Context(), func() {}, is("aws/a")); err != nil || !d.has(layout.KubeletClientFile) {
			t.Fatalf("with an answer: got %v, or no certificate", err)
		}
	})
}

func TestARestartWithinABootNeedsNoMetadataService(t *testing.T) {
	d := joinedOn(t, "aws/a")
	err := d.checkOwner(t.Context(), func() {}, func(context.Context) (string, error) {
		t.Error("it asked")
		return "aws/a", nil
	})
	if err != nil || !d.has(layout.KubeletClientFile) {
		t.Errorf("got %v, or no certificate", err)
	}
}
