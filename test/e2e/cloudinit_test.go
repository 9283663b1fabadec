//go:build lab && e2e

package e2e

import (
	"context"
	"regexp"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// TestCloudInit makes a cluster on a blank VM. On AWS, the Node's name is not the hostname that kubeadm would take.
func TestCloudInit(t *testing.T) {
	ctx, l, worker := t.Context(), newLab(t), lab.Node(1)
	must(t, l.Launch(ctx, cloud.AWS, 0, cp, worker))
	installDeb(t, "spirelet", cp, worker)
	installDeb(t, "spirelet-server", cp)
	must(t, cp.WriteFile(ctx, lab.KubeadmConfigFile, l.KubeadmConfig(), 0o644))
	const initLine = "spirelet init" + labInitFlags
	find := func(pattern, printed string) string {
		t.Helper()
		match := regexp.MustCompile(pattern).FindStringSubmatch(printed)
		if match == nil {
			t.Fatalf("%q is missing from:\n%s", pattern, printed)
		}
		return match[1]
	}

	sh(t, cp, find("run `(spirelet-server init .*?)`", sh(t, cp, "! "+initLine+" 2>&1")))
	shFails(t, cp, initLine, "a pool with controlPlane: true")
	must(t, l.OpenClouds(ctx, cloud.AWS))
	sh(t, cp, initLine+" --dry-run\ntest ! -e "+layout.HostKeyFile)
	printed := sh(t, cp, initLine)
	t.Log(printed)
	must(t, lab.AfterKubeadmInit(ctx))
	sh(t, worker, find(`\n  (spirelet join .*)`, printed))

	for _, vm := range []lab.Host{cp, worker} {
		must(t, vm.WaitReady(ctx))
		expectOnSVIDs(t, vm)
		expectProxy(t, vm, layout.KubeProxyDaemonSet)
		testDescribedByCloud(t, vm)
	}
	expectSame(t, "the first host's taints", layout.ControlPlaneLabel, nodeField(t, cp, ".spec.taints[*].key"))
	must(t, worker.RunPod(ctx, "web"))
	eventually(t, time.Minute, "the API server reads a pod's log", func(ctx context.Context) error {
		_, err := lab.Kubectl(ctx, "logs", "web")
		return err
	})
	expectTokenJoinsNothing(t)
	eventually(t, time.Minute, "the server's doctor finds nothing wrong", func(ctx context.Context) error {
		_, err := cp.Run(ctx, "spirelet-server", "doctor")
		return err
	})
	must(t, holds(sh(t, cp, initLine), "already, and changed nothing"))
}
