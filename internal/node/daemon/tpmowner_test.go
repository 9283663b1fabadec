package daemon

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

const boardFile = layout.DMIDir + "/product_uuid"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (d *daemon) put(t *testing.T, text string, paths ...string) {
	t.Helper()
	for _, path := range paths {
		must(t, sink.New(d.Root).Put(path, []byte(text)))
	}
}

func newDaemon(t *testing.T) *daemon {
	return &daemon{Options: Options{Root: layout.Root(t.TempDir()), Log: slog.New(slog.DiscardHandler), Config: config.Config{Evidence: "tpm"}}}
}

func TestAnotherTPMGetsNoneOfTheCertificates(t *testing.T) {
	d, chip := newDaemon(t), tpmtest.Start(t)
	d.Config.TPM.Device = chip.Socket
	d.put(t, "theirs", nodeFiles...)
	for _, same := range []bool{true, true, false} {
		if d.reboot(t); !same {
			chip.Replace()
		}
		must(t, d.awaitOwnDisk(t.Context(), func() {}))
		for _, path := range nodeFiles {
			// The grant stays, so that a new motherboard needs only the server's word.
			if d.has(path) != (same || path == layout.StateFile) {
				t.Errorf("with the same TPM: %t; %s is there: %t", same, path, d.has(path))
			}
		}
	}
}

func TestATPMThatDoesNotAnswerDiscardsNothing(t *testing.T) {
	for board, usable := range map[string]bool{"a": true, "b": false, "": false} {
		synctest.Test(t, func(t *testing.T) {
			d := newDaemon(t)
			d.put(t, "a", append(nodeFiles, boardFile)...)
			must(t, d.checkTPM(t.Context(), func() {}, is("ek")))
			d.reboot(t)
			d.put(t, board, boardFile)

			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			started := false
			err := d.checkTPM(ctx, func() { started = !d.has(layout.KubeletClientFile) }, silent)
			if !started || (err == nil) != usable || d.has(layout.KubeletClientFile) != usable {
				t.Errorf("on the board %q: %v; the kubelet started without its certificate: %t", board, err, started)
			}
			if usable {
				must(t, d.checkTPM(t.Context(), func() { t.Error("the next daemon of this boot hides the certificate again") }, silent))
			}
			if must(t, d.checkTPM(t.Context(), func() {}, is("ek"))); !d.has(layout.KubeletClientFile) {
				t.Error("the certificate is lost")
			}
		})
	}
}

func TestABoardWithoutAUUIDOutlivesItsTPM(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDaemon(t)
		d.put(t, "ours", nodeFiles...)
		must(t, d.checkTPM(t.Context(), func() {}, is("ek")))
		d.reboot(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := d.checkTPM(ctx, func() {}, silent); err != nil || !d.has(layout.KubeletClientFile) {
			t.Errorf("the kubelet has no certificate: %v", err)
		}
	})
}

func TestAnotherTPMThatIsSlowGetsNoCertificateEither(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newDaemon(t)
		d.put(t, "theirs", nodeFiles...)
		must(t, d.checkTPM(t.Context(), func() {}, is("theirs")))
		d.reboot(t)
		must(t, d.checkTPM(t.Context(), func() {}, func(context.Context) (string, error) {
			time.Sleep(10 * quickTPM)
			return "ours", nil
		}))
		if d.has(layout.KubeletClientFile) {
			t.Error("the kubelet has the other machine's certificate")
		}
	})
}
