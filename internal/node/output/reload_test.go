package output_test

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
)

const reloaded = `app: {pem: /srv/app/app.pem, reload: {command: [/bin/reload]}}`

func hang(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestAReloadRunsOnceForEachChangeAndAfterTheWrite(t *testing.T) {
	simulate(t, func(w *world) {
		var seen string
		w.reload = func(context.Context) error { seen = w.read("/srv/app/app.pem"); return nil }
		w.start(reloaded)
		w.pass(time.Minute)
		w.wantReloads(1)
		if next := w.rotate(app); seen != string(next.PEM()) {
			t.Error("the reload did not see the new file")
		}
		w.start(reloaded)
		w.pass(time.Minute)
		w.wantReloads(2)
		w.wantHealthy("app")
	})
}

func TestAReloadStillRunsIfTheDaemonEndsAfterTheWrite(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(reloaded)
		succeed := w.reload
		w.set(func() { w.reload = hang })
		w.rotate(app)
		w.stop()
		w.reload, w.reloads = succeed, 0
		w.start(reloaded)
		w.wantReloads(1)
		if writes := w.status("app").Writes; writes != 0 {
			t.Errorf("%d writes of a file that was in place", writes)
		}
	})
}

func TestAFailedReloadIsReportedAndRetriedWithBackoff(t *testing.T) {
	simulate(t, func(w *world) {
		w.reload = func(context.Context) error { return errors.New("exited with status 1") }
		w.start(reloaded)
		w.pass(50 * time.Minute)
		w.wantProblem("app", status.CodeReloadFailed, "exited with status 1")
		if w.reloads < 12 || w.reloads > 30 {
			t.Errorf("%d tries in 50 minutes", w.reloads)
		}
		w.set(func() { w.reload = func(context.Context) error { return nil } })
		w.pass(5 * time.Minute)
		w.wantHealthy("app")
	})
}

func TestFilesRotateWhileAReloadHangs(t *testing.T) {
	simulate(t, func(w *world) {
		w.reload = hang
		w.start(reloaded + `, other: {identity: app, pem: /srv/other/app.pem}`)
		w.rotate(app)
		w.wantFile("/srv/app/app.pem", w.current())
		w.wantFile("/srv/other/app.pem", w.current())
		w.wantReloads(1)
		if w.keeper.Settled() || !w.status("app").Pending {
			t.Error("the reload counts as done")
		}
	})
}

func TestAReloadForTheCAIgnoresNewCertificates(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {files: {folder: /srv/app}, reload: {unit: etcd, when: ca}}`)
		w.rotate(app)
		w.wantReloads(1)
		w.change(func(installed *sink.Installed) { installed.Roots = w.clusterCA.Bundle() })
		w.wantReloads(2)
	})
}

func TestAReloadForTheCAAlsoRunsForAKubeconfigsNewServer(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {kubeconfig: /srv/app/config, reload: {unit: app, when: ca}}`)
		w.rotate(app)
		w.wantReloads(1)
		w.change(func(installed *sink.Installed) { installed.State.APIServer = "https://moved:6443" })
		w.wantReloads(2)
	})
}

func TestReloadsExceptTheFirstAreSpreadOverTime(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {pem: /srv/app/app.pem, reload: {unit: etcd, spread: 10m}}`)
		w.wantReloads(1)
		w.rotate(app)
		w.wantFile("/srv/app/app.pem", string(w.rotate(app).PEM()))
		w.wantReloads(1)
		w.pass(10 * time.Minute)
		w.wantReloads(2)
		w.wantHealthy("app")
	})
}

func TestAReloadThatIsHeldBackIsNoFailureAndIsTriedAgainWithinSeconds(t *testing.T) {
	simulate(t, func(w *world) {
		w.reload = func(context.Context) error { return restart.ErrPostponed }
		w.start(reloaded)
		w.pass(30 * time.Minute)
		if s := w.status("app"); s.Problem != nil || !s.Pending || s.Reloads != 0 {
			t.Errorf("while it waits: %+v", s)
		}
		w.set(func() { w.reload = func(context.Context) error { return nil } })
		w.pass(5 * time.Second)
		w.wantHealthy("app")
	})
}

func TestAContainerThatHasLostTheFolderIsReloadedOnceItsFilesAreBack(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {kubeconfig: /srv/app/config, reload: {process: app, signal: TERM, when: ca}}`)
		end := processtest.Start(t, w.root, processtest.Process{
			Args: []string{"app", "--kubeconfig=/srv/app/config", "--key=/srv/app/own.key"}, InnerPID: 1, Mounts: []string{"/srv/app//deleted /srv/app"},
		})
		w.rotate(app)
		w.wantReloads(1) // it could not start without its own key
		w.write("/srv/app/own.key", "key")
		w.set(func() { w.reload = func(context.Context) error { end(); return nil } })
		w.must(os.Remove(w.root.Path("/srv/app/config")))
		w.pass(5 * time.Second)
		w.wantReloads(2)
		w.rotate(app)
		w.wantReloads(2)
	})
}
