package restart_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

const ca, kubeconfig = layout.KubeProxyCAFile, layout.KubeProxyKubeconfig

// write gives the file the time of the test's own clock.
func write(t *testing.T, root layout.Root, path, text string) {
	t.Helper()
	_, err := atomicfile.Ensure(root.Path(path), []byte(text), 0o600, 0o700)
	if err = errors.Join(err, os.Chtimes(root.Path(path), time.Now(), time.Now())); err != nil {
		t.Fatal(err)
	}
}

func TestOneChangeIsOneRestartAfterTheNodesDelayOrAtOnceIfItCannotWait(t *testing.T) {
	const delay = 3 * time.Minute
	first, second, third := svidtest.NewCA(t).PEM(), svidtest.NewCA(t).PEM(), svidtest.NewCA(t).PEM()
	old, more := first+second, first+second+third
	for name, tc := range map[string]struct {
		path, text                string
		caStoppedWorking, stopped bool
		// late says that the component starts after the daemon's first probe.
		late bool
		// want is about how long after the change the restart comes, or -1 for never.
		want time.Duration
	}{
		"a further CA":                  {path: ca, text: more, want: delay},
		"a CA that is needed now":       {path: ca, text: more, caStoppedWorking: true},
		"another endpoint":              {path: kubeconfig, text: "moved"},
		"a file restored as it was":     {path: ca, text: old, want: -1},
		"the same CAs in another order": {path: ca, text: second + first, want: -1},
		"a file that it cannot load":    {path: ca, text: "", want: -1},
		"a file touched after a boot":   {path: ca, text: old, late: true, want: -1},
		"a component that does not run": {path: ca, text: more, stopped: true, want: -1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				root := layout.Root(t.TempDir())
				write(t, root, ca, old)
				write(t, root, kubeconfig, "here")
				started, running := time.Now(), func() bool { return true }
				if tc.late {
					boot := started.Add(30 * time.Second)
					running = func() bool { return time.Now().After(boot) }
					started = boot
				}
				if tc.stopped {
					started = time.Time{}
				}
				var restarts []time.Time
				run := func(during func()) {
					inputs := &restart.Inputs{Root: root, CAFile: ca, Kubeconfig: kubeconfig, CAStoppedWorking: func(_ context.Context, loaded []byte) bool {
						return tc.caStoppedWorking && string(loaded) == old
					}}
					watcher := &restart.Watcher{
						Log: slog.New(slog.DiscardHandler), Delay: func() time.Duration { return delay },
						Probe: func(ctx context.Context) restart.Need {
							return inputs.Need(ctx, func() (time.Time, error) {
								if !running() {
									return time.Time{}, nil
								}
								return started, nil
							})
						},
						Restart: func(context.Context) error { started = time.Now(); restarts = append(restarts, started); return nil },
					}
					ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
					defer cancel()
					time.AfterFunc(time.Minute+time.Second/2, during)
					watcher.Run(ctx)
				}
				changed := time.Now().Add(time.Minute)
				run(func() { write(t, root, tc.path, tc.text) })
				run(func() {}) // a new daemon
				if tc.want < 0 {
					if len(restarts) > 0 {
						t.Errorf("restarted at %v", restarts)
					}
					return
				}
				if len(restarts) != 1 || restarts[0].Sub(changed) < tc.want || restarts[0].Sub(changed) > tc.want+15*time.Second {
					t.Errorf("changed at %v, restarted at %v, want once after %v", changed, restarts, tc.want)
				}
			})
		})
	}
}

func TestAFileThatWasLostForAWhileRestartsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := layout.Root(t.TempDir())
		inputs := &restart.Inputs{Root: root, CAFile: ca, Kubeconfig: kubeconfig}
		write(t, root, ca, svidtest.NewCA(t).PEM())
		time.Sleep(time.Second)
		write(t, root, kubeconfig, "here")
		started := time.Now()
		for _, step := range []func(){func() {}, func() { _ = os.Remove(root.Path(kubeconfig)) }, func() { write(t, root, kubeconfig, "here") }} {
			time.Sleep(time.Second)
			step()
			if need := inputs.Need(t.Context(), func() (time.Time, error) { return started, nil }); need.Reason != "" {
				t.Fatal(need.Reason)
			}
		}
	})
}

func TestAComponentThatStartedOnTemporaryContentRestartsThoughTheFileIsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root, right := layout.Root(t.TempDir()), svidtest.NewCA(t).PEM()
		inputs := &restart.Inputs{Root: root, CAFile: ca}
		write(t, root, ca, right)
		started := time.Now()
		need := func() string {
			return inputs.Need(t.Context(), func() (time.Time, error) { return started, nil }).Reason
		}
		need()
		time.Sleep(time.Second)
		write(t, root, ca, svidtest.NewCA(t).PEM())
		started = time.Now()
		time.Sleep(time.Second)
		write(t, root, ca, right)
		if need() == "" {
			t.Error("it runs on with the wrong CA")
		}
	})
}

func TestATimeFromBeforeTheClockWasSetBackRestartsNothing(t *testing.T) {
	root, later := layout.Root(t.TempDir()), time.Now().Add(48*time.Hour)
	write(t, root, ca, svidtest.NewCA(t).PEM())
	if err := os.Chtimes(root.Path(ca), later, later); err != nil {
		t.Fatal(err)
	}
	inputs := &restart.Inputs{Root: root, CAFile: ca}
	if need := inputs.Need(t.Context(), func() (time.Time, error) { return time.Now(), nil }); need.Reason != "" {
		t.Error(need.Reason)
	}
}

func TestNodesDelaysAreSpreadEvenly(t *testing.T) {
	var perMinute [5]int
	for n := range 1000 {
		perMinute[restart.Delay(fmt.Sprint("node", n), "the kubelet", 5*time.Minute)/time.Minute]++
	}
	for _, nodes := range perMinute {
		if nodes < 150 || nodes > 250 {
			t.Fatalf("nodes in each minute: %v", perMinute)
		}
	}
}

const ourFolder = layout.KubeProxyDir + " " + layout.KubeProxyDir

func TestOnlyOurKubeProxyIsWatched(t *testing.T) {
	for mount, want := range map[string]bool{
		ourFolder:                true,
		"/x /var/lib/kube-proxy": false,
		"0:77 " + ourFolder:      false, // a path that a pod has made in a volume in memory
		"/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/v" + ourFolder: false,
	} {
		root := layout.Root(t.TempDir())
		write(t, root, ca, svidtest.NewCA(t).PEM())
		write(t, root, kubeconfig, "here")
		write(t, root, layout.KubeProxyClientFile, "key")
		processtest.Start(t, root, processtest.Process{Args: []string{"kube-proxy"}, Age: time.Hour, InnerPID: 1, Mounts: []string{mount}})
		if proxy := restart.NewKubeProxy(root, restart.Host{}, nil); (proxy.Probe(t.Context()).Reason != "") != want {
			t.Errorf("with %s mounted: want a need for a restart to be %v", mount, want)
		}
	}
}

func TestKubeProxyRestartsAtOnceWhenItsLostFolderIsBack(t *testing.T) {
	for _, source := range []string{layout.KubeProxyDir + "//deleted", layout.KubeProxyDir + ".old"} {
		root, errReached := layout.Root(t.TempDir()), errors.New("the restart has begun")
		proxy := restart.NewKubeProxy(root, restart.Host{KubeletUp: func(context.Context) error { return errReached }}, nil)
		end := processtest.Start(t, root, processtest.Process{Args: []string{"kube-proxy"}, Age: time.Hour, InnerPID: 1, Mounts: []string{source + " " + layout.KubeProxyDir}})
		for _, file := range []string{ca, kubeconfig, layout.KubeProxyClientFile} {
			if need := proxy.Probe(t.Context()); need.Reason != "" {
				t.Errorf("without %s: %+v", file, need)
			}
			write(t, root, file, svidtest.NewCA(t).PEM())
		}
		if need := proxy.Probe(t.Context()); need.Reason == "" || !need.Since.IsZero() || !errors.Is(proxy.Restart(t.Context()), errReached) {
			t.Errorf("with %s mounted: %+v", source, need)
		}
		end()
		processtest.Start(t, root, processtest.Process{Args: []string{"kube-proxy"}, Age: -time.Second, InnerPID: 1, Mounts: []string{ourFolder}})
		if need := proxy.Probe(t.Context()); need.Reason != "" || proxy.Restart(t.Context()) != nil {
			t.Errorf("after the restart: %+v", need)
		}
	}
}

func TestNothingIsEndedThatNothingWouldStartAgain(t *testing.T) {
	host := restart.Host{
		RestartUnit: func(context.Context, string, int) (bool, error) { return false, nil },
		KubeletUp:   func(context.Context) error { return errors.New("the kubelet does not answer") },
	}
	for want, p := range map[string]processtest.Process{
		"only the kubelet would":    {InnerPID: 1},
		"nothing would start":       {Cgroup: "/user.slice/session-1.scope"},
		"nor a unit's main process": {Cgroup: "/system.slice/ssh.service"},
	} {
		root := layout.Root(t.TempDir())
		p.Args, p.Mounts = []string{"kube-apiserver", "/file"}, []string{"/ /host"}
		processtest.Start(t, root, p)
		if err := host.Restart(t.Context(), process.Readers(root, "kube-apiserver", "/", p.Args[1:])[0], 0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
