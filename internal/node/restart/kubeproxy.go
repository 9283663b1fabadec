package restart

import (
	"context"
	"errors"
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
	folder Folder
}

// NewKubeProxy passes caStoppedWorking on as Inputs.CAStoppedWorking.
func NewKubeProxy(root layout.Root, host Host, caStoppedWorking func(context.Context, []byte) bool) *KubeProxy {
	return &KubeProxy{host: host, folder: Folder{Root: root, Path: layout.KubeProxyDir}, inputs: Inputs{Root: root, CAFile: layout.KubeProxyCAFile, Kubeconfig: layout.KubeProxyKubeconfig, CAStoppedWorking: caStoppedWorking}}
}

// find skips kubeadm's kube-proxy, and any other pod that does not mount our folder.
func (k *KubeProxy) find() (current process.Process, lost []process.Process) {
	all, lost := process.Mounting(k.inputs.Root, "kube-proxy", layout.KubeProxyDir)
	for _, file := range []string{layout.KubeProxyKubeconfig, layout.KubeProxyCAFile, layout.KubeProxyClientFile} {
		if !k.inputs.Root.Has(file) {
			lost = nil // it could not start yet
		}
	}
	return Oldest(all), lost
}

// Probe reports whether kube-proxy needs a restart.
func (k *KubeProxy) Probe(ctx context.Context) Need {
	if need := k.folder.Need(func() (bool, error) {
		_, lost := k.find()
		return len(lost) > 0, nil
	}); need.Reason != "" {
		return need
	}
	return k.inputs.Need(ctx, func() (time.Time, error) {
		current, _ := k.find()
		return current.Started, nil
	})
}

// Restart restarts each kube-proxy that needs it.
func (k *KubeProxy) Restart(ctx context.Context) (err error) {
	current, due := k.find()
	if len(due) == 0 && current.PID != 0 && k.Probe(ctx).Reason != "" {
		due = append(due, current)
	}
	for _, p := range due {
		err = errors.Join(err, k.host.Restart(ctx, p, proxyGrace))
	}
	return err
}
