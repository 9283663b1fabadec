package daemon

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/careporter"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
)

// components are the programs that cannot reload all that the loop writes.
type components struct {
	kubelet, kubeProxy, apiServer *restart.Watcher
}

func (d *daemon) newComponents() components {
	watcher := func(name string, probe func(context.Context) restart.Need, allowed bool, act func(context.Context) error) *restart.Watcher {
		w := &restart.Watcher{Name: name, Log: d.Log, Probe: probe}
		w.Delay = func() time.Duration { return restart.Delay(d.granted().Node, name, d.Config.RestartSpread) }
		if allowed {
			w.Restart = act
		}
		return w
	}
	served := func(ctx context.Context) ([]*x509.Certificate, error) {
		return kubelet.ServedChain(ctx, d.Root, d.granted())
	}
	host := restart.Host{RestartUnit: restartMain, KubeletUp: func(ctx context.Context) error {
		_, err := served(ctx)
		return err
	}}
	kubeletProbe := kubelet.Probe(d.Root, kubelet.Sight{Served: served, Started: kubeletStart, Outgrown: d.outgrown})
	proxy, apiServer := restart.NewKubeProxy(d.Root, host, d.outgrown), controlplane.NewAPIServer(d.Root, host, d.Config.RestartSpread/10, d.connect)
	return components{
		kubelet:   watcher("the kubelet", kubeletProbe, d.Config.Kubelet.Restart, func(ctx context.Context) error { return restartUnit(ctx, layout.KubeletUnit) }),
		kubeProxy: watcher("kube-proxy", proxy.Probe, true, proxy.Restart),
		apiServer: watcher("the API server", apiServer.Probe, d.Config.APIServer.Restart, apiServer.Restart),
	}
}

// tendComponents restarts them at need, and tells the cluster what they hold, until ctx ends.
func (d *daemon) tendComponents(ctx context.Context) {
	all := []*restart.Watcher{d.kubelet, d.kubeProxy, d.apiServer}
	var tasks sync.WaitGroup
	for _, watcher := range all {
		tasks.Go(func() { watcher.Run(ctx) })
	}
	publisher := careporter.Publisher{Root: d.Root, Log: d.Log, Granted: d.granted, Connect: d.connect, Components: all}
	publisher.Run(ctx)
	tasks.Wait()
}

func (c components) warnings() (warnings []status.Problem) {
	if reason := c.kubelet.Stale(); reason != "" {
		warnings = append(warnings, status.Problem{
			Code:    status.CodeKubeletStale,
			Message: "the kubelet needs a restart: " + reason,
			Remedy:  "run `systemctl restart kubelet`; if that does not help, run `spirelet doctor`",
		})
	}
	for _, watcher := range []*restart.Watcher{c.kubeProxy, c.apiServer} {
		if reason := watcher.Stale(); reason != "" {
			warnings = append(warnings, status.Problem{
				Code:    status.CodeRestartPending,
				Message: watcher.Name + " needs a restart: " + reason,
				Remedy:  "mend what holds it back, or restart it yourself: see docs/how-to/replace-ca.md",
			})
		}
	}
	return warnings
}

func (d *daemon) granted() state.State { return d.loop.Report().State }

// connect returns a client that is this node, and its name.
func (d *daemon) connect() (*kubeapi.Client, string, error) {
	credential, err := sink.Read(d.Root, identity.KubeletClient)
	if err != nil {
		return nil, "", err
	}
	if time.Now().After(credential.Leaf().NotAfter) {
		return nil, "", errors.New("the node's certificate has expired")
	}
	granted := d.granted()
	api, err := kubeapi.New(granted.APIServer, []byte(granted.ClusterCA), credential.TLS())
	return api, granted.Node, err
}

// outgrown reports whether the API server shows a certificate that ca does not verify.
func (d *daemon) outgrown(ctx context.Context, ca []byte) bool {
	api, err := kubeapi.New(d.granted().APIServer, ca, nil)
	if err != nil {
		return true
	}
	defer api.Close()
	_, refused := errors.AsType[*tls.CertificateVerificationError](api.Do(ctx, kubeapi.Request{Method: http.MethodGet, Path: "/livez/ping"}, nil))
	return refused
}

func restartMain(ctx context.Context, unit string, pid int) (isMain bool, err error) {
	err = withSystemd(ctx, func(ctx context.Context, conn *systemd.Conn) error {
		main, err := conn.MainPID(ctx, unit)
		if isMain = err == nil && main == pid; !isMain {
			return err
		}
		return conn.TryRestart(ctx, unit)
	})
	return isMain, err
}
