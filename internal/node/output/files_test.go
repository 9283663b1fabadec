package output_test

import (
	"crypto/tls"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestAPEMFollowsItsIdentityAndIsWrittenOnlyForAChange(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {pem: /srv/app/app.pem, mode: 0640}`)
		w.wantFile("/srv/app/app.pem", w.current())
		w.pass(time.Minute)
		w.wantFile("/srv/app/app.pem", string(w.rotate(app).PEM()))
		if info, err := os.Stat(w.root.Path("/srv/app/app.pem")); err != nil || info.Mode() != 0o640 || w.status("app").Writes != 2 {
			t.Errorf("got %v, %v, %+v", info, err, w.status("app"))
		}
	})
}

func TestSeparateFilesWorkWhereverTheFolderIsMountedAndLeaveNoOldGeneration(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {files: {folder: /srv/app}}, other: {identity: app, files: {folder: /srv/app, cert: a, key: b, caFile: c}}`)
		for range 3 {
			w.rotate(app)
		}
		w.pass(10 * time.Second)
		w.stop()
		w.must(os.Rename(w.root.Path("/srv/app"), w.root.Path("/mounted")))
		if got := w.read("/mounted/tls.crt") + w.read("/mounted/tls.key"); got != w.current() || strings.Contains(w.read("/mounted/tls.crt"), "KEY") {
			t.Errorf("the certificate and key are\n%s", got)
		}
		w.wantFile("/mounted/ca.crt", w.spire.PEM())
		w.wantFile("/mounted/b", w.read("/mounted/tls.key"))
		w.wantEntries("/mounted", 2*5) // three names, the switch and one generation
	})
}

func TestOneRenameSwitchesAllSeparateFiles(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {files: {folder: /srv/app}}`)
		before, first := w.read("/srv/app/tls.crt"), w.current()
		link, err := os.Lstat(w.root.Path("/srv/app/tls.key"))
		w.must(err)
		generation, err := filepath.EvalSymlinks(w.root.Path("/srv/app/..app"))
		w.must(err)
		w.rotate(app)
		w.change(func(*sink.Installed) {}) // as when another identity follows at once
		if after, err := os.Lstat(w.root.Path("/srv/app/tls.key")); err != nil || !os.SameFile(link, after) || w.read("/srv/app/tls.crt") == before {
			t.Errorf("the names themselves were replaced, or nothing changed: %v", err)
		}
		// A reader that has resolved the switch still finds its pair.
		pair, err := tls.LoadX509KeyPair(filepath.Join(generation, "tls.crt"), filepath.Join(generation, "tls.key"))
		if old, _ := tls.X509KeyPair([]byte(first), []byte(first)); err != nil || !pair.Leaf.Equal(old.Leaf) {
			t.Errorf("the generation before: %v", err)
		}
	})
}

func TestDamagedOutputsAreRestoredWithoutAReload(t *testing.T) {
	for name, damage := range map[string]func(path string) error{
		"deleted":        os.Remove,
		"folder deleted": func(path string) error { return os.RemoveAll(filepath.Dir(path)) },
		"overwritten":    func(path string) error { return os.WriteFile(path, []byte("junk"), 0o600) },
		"loosened":       func(path string) error { return os.Chmod(path, 0o644) },
		"a pipe":         func(path string) error { _ = os.Remove(path); return syscall.Mkfifo(path, 0o600) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(w *world) {
				w.start(`app: {pem: /srv/a/key, reload: {unit: a}}, b: {identity: app, files: {folder: /srv/b, key: key}, reload: {unit: b}}`)
				for _, path := range []string{"/srv/a/key", "/srv/b/key"} {
					want := w.read(path)
					w.must(damage(w.root.Path(path)))
					w.pass(10 * time.Second)
					if info, err := os.Stat(w.root.Path(path)); err != nil || info.Mode() != 0o600 {
						t.Fatalf("%s: %v, %v", path, info, err)
					}
					w.wantFile(path, want)
				}
				w.wantReloads(2)
			})
		})
	}
}

func TestAKubeconfigInEachMode(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {kubeconfig: /srv/k/exec}, file: {identity: app, kubeconfig: /srv/k/file, credentialMode: file, server: "https://127.0.0.1:6443"},
			whole: {identity: app, kubeconfig: /srv/k/whole, credentialMode: embedded}`)
		before := w.read("/srv/k/exec")
		w.rotate(app)
		w.wantFile("/srv/k/exec", before)
		read := func(path string) kubeconfigfile.Context {
			c, err := kubeconfigfile.Read(w.root.Path(path))
			if err != nil || string(c.CA.Data) != w.clusterCA.PEM() {
				t.Fatalf("%s: %+v, %v", path, c, err)
			}
			return c
		}
		exec, file, whole := read("/srv/k/exec"), read("/srv/k/file"), read("/srv/k/whole")
		if exec.Server != "https://cp:6443" || exec.Command != layout.BinaryLink || file.Server != "https://127.0.0.1:6443" || file.Command != "" {
			t.Errorf("got %+v and %+v", exec, file)
		}
		w.wantFile(exec.PluginFile(), w.current())
		w.wantFile(file.Key.File, w.current())
		if string(whole.Cert.Data)+string(whole.Key.Data) != w.current() {
			t.Error("the embedded credential is not the current one")
		}
	})
}

func TestAKubeconfigForAnotherUserRunsAPluginOutsideOurPrivateFolder(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {kubeconfig: /srv/k/config, group: "` + strconv.Itoa(os.Getegid()) + `"}`)
		self, _ := os.Executable()
		if c, err := kubeconfigfile.Read(w.root.Path("/srv/k/config")); err != nil || c.Command != self {
			t.Errorf("got %+v, %v", c, err)
		}
	})
}

func TestFileModeWithAShortLifetimeIsWrittenAndReported(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`late: {kubeconfig: /srv/k/config, credentialMode: file}`)
		w.wantProblem("late", status.CodeOutputFailed, "no late certificate yet")
		w.wantFile("/srv/k/config.pem", string(w.rotate("late").PEM()))
		w.wantProblem("late", status.CodeOutputFailed, "at least 15m")
	})
}

func TestACAFileFollowsEverySourceAndHoldsNoKey(t *testing.T) {
	simulate(t, func(w *world) {
		extra, nextRoot := svidtest.NewCA(w.t), svidtest.NewCA(w.t)
		_, key, _ := strings.Cut(w.current(), "-----BEGIN PRIVATE")
		w.write("/etc/etcd/ca.pem", extra.PEM()+w.spire.PEM()+"-----BEGIN PRIVATE"+key)
		w.start(`trust: {caFile: /srv/t/ca.crt, ca: [spire, cluster, /etc/etcd/ca.pem]}`)
		w.wantFile("/srv/t/ca.crt", w.spire.PEM()+w.clusterCA.PEM()+extra.PEM())

		w.write("/etc/etcd/ca.pem", extra.PEM())
		w.change(func(installed *sink.Installed) {
			installed.Roots, installed.State.ClusterCA = nextRoot.Bundle(), extra.PEM()
		})
		w.wantFile("/srv/t/ca.crt", nextRoot.PEM()+extra.PEM())
	})
}

func TestCertificatesRotateWhileACAFileIsDamaged(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {files: {folder: /srv/app}, ca: [/etc/etcd/ca.pem]}`)
		w.wantProblem("app", status.CodeOutputFailed, "no such file")
		w.wantEntries("/srv/app", 0)
		w.write("/etc/etcd/ca.pem", w.clusterCA.PEM())
		w.pass(10 * time.Second)
		w.wantHealthy("app")

		w.write("/etc/etcd/ca.pem", "")
		w.rotate(app)
		w.wantProblem("app", status.CodeOutputFailed, "last good content")
		w.wantFile("/srv/app/ca.crt", w.clusterCA.PEM())
		if !strings.HasPrefix(w.current(), w.read("/srv/app/tls.crt")) {
			t.Error("the certificate did not rotate")
		}
	})
}

func TestEachBadOutputIsNamedAndTheGoodOneRotates(t *testing.T) {
	simulate(t, func(w *world) {
		w.write("/srv/file", "")
		w.start(`app: {pem: /srv/app/app.pem}, unknown: {pem: /srv/bad/a}, direct: {pem: /srv/bad/b}, typo: {Pem: /srv/bad/c},
			one: {identity: app, pem: /srv/bad/d}, two: {identity: app, pem: /srv/bad/d},
			blocked: {identity: app, pem: /srv/file/e}, nobody: {identity: app, pem: /srv/bad/f, owner: no-such-user}`)
		w.wantFile("/srv/app/app.pem", string(w.rotate(app).PEM()))
		w.wantHealthy("app")
		w.wantProblem("unknown", status.CodeOutputFailed, "the identity unknown is not granted")
		w.wantProblem("direct", status.CodeOutputFailed, "calls the Workload API itself")
		w.wantProblem("typo", status.CodeOutputInvalid, `did you mean "pem"`)
		w.wantProblem("one", status.CodeOutputInvalid, "output two writes /srv/bad/d too")
		w.wantProblem("two", status.CodeOutputInvalid, "output one writes /srv/bad/d too")
		w.wantProblem("blocked", status.CodeOutputFailed, "/srv/file: not a directory")
		w.wantProblem("nobody", status.CodeOutputFailed, "no-such-user")
		w.wantEntries("/srv/bad", 0)
	})
}

func TestTheFilesOfAWithdrawnIdentityStay(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {pem: /srv/app/app.pem}`)
		w.change(func(installed *sink.Installed) { installed.State.Roles = nil })
		w.wantProblem("app", status.CodeOutputFailed, "not granted")
		w.wantFile("/srv/app/app.pem", w.current())
	})
}

func TestALinkInPlaceOfAFileIsReplacedAndNotFollowed(t *testing.T) {
	simulate(t, func(w *world) {
		w.write("/srv/app/victim/tls.key", "precious")
		for link, target := range map[string]string{"app.pem": "victim/tls.key", "tls.key": "victim/tls.key", "..set": "..set.1", "..set.1": "victim"} {
			w.must(os.Symlink(target, w.root.Path("/srv/app/"+link)))
		}
		w.start(`app: {pem: /srv/app/app.pem}, set: {identity: app, files: {folder: /srv/app}}`)
		w.pass(10 * time.Second)
		w.wantHealthy("set")
		w.wantFile("/srv/app/app.pem", w.current())
		w.wantFile("/srv/app/victim/tls.key", "precious")
		w.wantEntries("/srv/app/victim", 1)
	})
}

func TestALinkOnTheWayIsFollowedOnlyIfNoOtherUserCanHaveMadeIt(t *testing.T) {
	simulate(t, func(w *world) {
		w.write("/srv/real/other", "")
		w.must(os.Symlink("real", w.root.Path("/srv/link")))
		w.must(os.Chmod(w.root.Path("/srv"), 0o777))
		w.start(`app: {pem: /srv/link/app.pem}`)
		w.wantProblem("app", status.CodeOutputFailed, "/srv/link: it is a link in a folder that others")
		w.wantEntries("/srv/real", 1)

		w.must(os.Chmod(w.root.Path("/srv"), 0o755))
		w.pass(10 * time.Second)
		w.wantFile("/srv/real/app.pem", w.current())
	})
}

func TestALinkLeadsNoOutputOntoOurFilesOrAnotherOutputs(t *testing.T) {
	simulate(t, func(w *world) {
		w.write(layout.KubeletKubeconfig, "precious")
		w.write("/srv/real/other", "")
		for link, target := range map[string]string{"k8s": "/etc/kubernetes", "state": layout.StateDir, "link": "real"} {
			w.must(os.Symlink(target, w.root.Path("/srv/"+link)))
		}
		w.start(`app: {pem: /srv/k8s/kubelet.conf}, state: {identity: app, pem: /srv/state/new/a},
			first: {identity: app, pem: /srv/real/a}, late: {pem: /srv/link/a}`)
		w.rotate("late")
		w.wantProblem("app", status.CodeOutputFailed, "no output may replace it")
		w.wantProblem("state", status.CodeOutputFailed, "no output may write in "+layout.StateDir)
		w.wantProblem("late", status.CodeOutputFailed, "output first writes /srv/real/a too")
		w.wantFile(layout.KubeletKubeconfig, "precious")
		w.wantFile("/srv/real/a", w.current())
		w.wantEntries("/var", 0)
	})
}

func TestTemporaryFilesOfACrashAreRemoved(t *testing.T) {
	simulate(t, func(w *world) {
		w.write("/srv/app/.app.pem.spirelet-123", "half a key")
		w.write("/srv/app/.app.pem.backup", "the operator's")
		w.start(`app: {pem: /srv/app/app.pem}`)
		w.wantEntries("/srv/app", 2)
		w.wantFile("/srv/app/.app.pem.backup", "the operator's")
	})
}

func TestAnExpiredCertificateIsWrittenOnlyWhereThereIsNoFile(t *testing.T) {
	simulate(t, func(w *world) {
		w.start(`app: {pem: /srv/app/app.pem}, set: {identity: app, files: {folder: /srv/set}}`)
		key := w.read("/srv/set/tls.key")
		w.pass(time.Hour)
		w.write("/srv/app/app.pem", "the operator's temporary fix")
		w.must(os.RemoveAll(w.root.Path("/srv/set")))
		w.pass(time.Minute)
		w.wantFile("/srv/app/app.pem", "the operator's temporary fix")
		w.wantFile("/srv/set/tls.key", key)
		w.wantProblem("app", status.CodeOutputFailed, "has expired")

		w.rotate(app)
		w.wantFile("/srv/app/app.pem", w.current())
		w.wantHealthy("app")
	})
}
