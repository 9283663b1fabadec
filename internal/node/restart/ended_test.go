package restart_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
)

func TestTheKubeletsRestartWaitsUntilAnEndedContainerRunsAgain(t *testing.T) {
	for startsAfter, want := range map[time.Duration]time.Duration{10 * time.Second: 10 * time.Second, time.Hour: 25 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			root := layout.Root(t.TempDir())
			proxy := processtest.Process{Args: []string{"kube-proxy", "/file"}, Mounts: []string{"/ /host"}, InnerPID: 1, Age: time.Hour}
			end := processtest.Start(t, root, proxy)
			p := process.Readers(root, "kube-proxy", "/", proxy.Args[1:])[0]
			end()
			host, began := restart.Host{KubeletUp: func(context.Context) error { return nil }, Ended: new(restart.Ended)}, time.Now()
			if err := host.Restart(t.Context(), p, 0); err != nil {
				t.Fatal(err)
			}
			proxy.Age = time.Second
			defer time.AfterFunc(startsAfter, func() { processtest.Start(t, root, proxy) }).Stop()
			host.Ended.AwaitStarts(t.Context())
			if waited := time.Since(began); waited < want || waited > want+time.Second {
				t.Errorf("with a start after %s, it waited for %s", startsAfter, waited)
			}
		})
	}
}
