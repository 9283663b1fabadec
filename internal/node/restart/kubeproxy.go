package restart

import (
	"context"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
)

// proxyGrace is ample: kube-proxy has nothing to finish, and its rules stay in the kernel.
const proxyGrace = 5 * time.Second

// KubeProxy is our kube-proxy, which never reloads its endpoint, nor before
// Kubernetes 1.36 its CA.
type KubeProxy struct {
	host   Host
	inputs Inputs
}

// NewKubeProxy takes outgrown as Inputs does.
func NewKubeProxy(root layout.Root, host Host, outgrown func(context.Context, []byte) bool) *KubeProxy {
	return &KubeProxy{host, Inputs{Root: root, CAFile: layout.KubeProxyCAFile, Kubeconfig: layout.KubeProxyKubeconfig, CAStoppedWorking: outgrown}}
}

// find skips kubeadm's kube-proxy, which does not mount our folder.
func (k *KubeProxy) find() process.Process {
	return Oldest(process.Find(k.inputs.Root, "kube-proxy"), func(p process.Process) bool { return p.Mounts(layout.KubeProxyDir) })
}

// Probe is for a Watcher.
func (k *KubeProxy) Probe(ctx context.Context) Need {
	return k.inputs.Need(ctx, func() (time.Time, error) { return k.find().Started, nil })
}

// Restart is for a Watcher.
func (k *KubeProxy) Restart(ctx context.Context) error {
	if p := k.find(); p.PID != 0 {
		return k.host.Restart(ctx, p, proxyGrace)
	}
	return nil
}
