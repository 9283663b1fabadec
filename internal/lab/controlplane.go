package lab

import (
	"context"
	_ "embed"
	"fmt"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	// APIServer is the cluster's endpoint, unless [Lab.StartLoadBalancer] has run.
	APIServer = "https://cp:6443"
	// KubeadmConfigFile is where [ControlPlane] has its kubeadm configuration.
	KubeadmConfigFile = "/root/kubeadm.yaml"

	useAdminConf = "mkdir -p /root/.kube; ln -sf /etc/kubernetes/admin.conf /root/.kube/config"
)

//go:embed kubeadm.yaml
var kubeadmConfig string

// KubeadmConfig returns the configuration of a plain kubeadm cluster that works
// in the lab. Any other must keep its settings.
func (l *Lab) KubeadmConfig() string {
	return strings.NewReplacer("$VERSION", l.kubernetes, "$ENDPOINT", l.endpoint.name, "$PODS", podSubnet, "$ETCD", l.etcd).Replace(kubeadmConfig)
}

// stackedEtcd and externalEtcd are the configuration's etcd section. The lab's
// power cut loses no write, and a machine that compiles can stall an fsync for seconds.
const (
	stackedEtcd  = `{local: {extraArgs: [{name: unsafe-no-fsync, value: "true"}]}}`
	externalEtcd = `{external: {endpoints: ["https://cp:2379"]}}`
)

// StartLoadBalancer boots [LoadBalancer], and makes it the endpoint of the cluster that is created afterwards.
func (l *Lab) StartLoadBalancer(ctx context.Context) error {
	if err := l.Boot(ctx, LoadBalancer); err != nil {
		return err
	}
	l.endpoint = LoadBalancer
	_, err := LoadBalancer.Shell(ctx, "systemctl disable --now kubelet; systemctl enable --now lab-haproxy")
	return err
}

// StartExternalEtcd runs etcd as a unit on [ControlPlane], for the cluster that is created afterwards.
// The configuration names no files for it: `spirelet-server kubeadm-config` fills those in.
func (l *Lab) StartExternalEtcd(ctx context.Context) error {
	l.etcd = externalEtcd
	_, err := ControlPlane.Shell(ctx, `for name in etcd-ca etcd-server; do kubeadm init phase certs $name --kubernetes-version `+l.kubernetes+`; done
		systemctl enable --now lab-etcd`)
	return err
}

// InitControlPlane runs `kubeadm init` on [ControlPlane], which becomes a Node on kubeadm's certificates.
func (l *Lab) InitControlPlane(ctx context.Context, config string) error {
	l.say("cp: kubeadm init")
	if err := ControlPlane.WriteFile(ctx, KubeadmConfigFile, config, 0o644); err != nil {
		return err
	}
	if _, err := ControlPlane.Run(ctx, "kubeadm", "init", "--config", KubeadmConfigFile); err != nil {
		return err
	}
	return AfterKubeadmInit(ctx)
}

// AfterKubeadmInit sets up kubectl and the watch behind [Host.NotReady]. It deletes the bootstrap
// token and the first kubelet's CSR, so that a test can show that spirelet needs neither.
func AfterKubeadmInit(ctx context.Context) error {
	_, err := ControlPlane.Shell(ctx, useAdminConf+`
		kubectl delete secrets --namespace=kube-system --field-selector=type=bootstrap.kubernetes.io/token
		kubectl delete csr --all
		systemctl enable --now node-readiness`)
	return err
}

// JoinControlPlane makes a host that has joined as a worker a control-plane host, as docs/how-to/nodes.md says.
func (l *Lab) JoinControlPlane(ctx context.Context, h Host) error {
	archive, err := ControlPlane.Shell(ctx, "cd /etc/kubernetes; tar --create pki/ca.* pki/sa.* pki/front-proxy-ca.* pki/etcd/ca.*")
	if err != nil {
		return err
	}
	if _, err = h.Pipe(ctx, strings.NewReader(archive), "tar", "--extract", "--directory=/etc/kubernetes"); err != nil {
		return err
	}
	if err := l.PrepareControlPlane(ctx, h); err != nil {
		return err
	}
	return l.addControlPlane(ctx, h, "kubeadm join --control-plane --discovery-file "+layout.KubeletKubeconfig+" --node-name "+h.name+
		" --skip-phases kubelet-start,kubelet-wait-bootstrap --ignore-preflight-errors FileAvailable--etc-kubernetes-kubelet.conf,Port-10250")
}

// TokenJoinControlPlane adds a control-plane host as plain kubeadm does.
func (l *Lab) TokenJoinControlPlane(ctx context.Context, h Host) error {
	line, err := ControlPlane.Shell(ctx, `key=$(kubeadm init phase upload-certs --upload-certs --config `+KubeadmConfigFile+` | tail -1)
		kubeadm token create --print-join-command --certificate-key "$key"`)
	if err != nil {
		return err
	}
	return l.addControlPlane(ctx, h, line)
}

func (l *Lab) addControlPlane(ctx context.Context, h Host, line string) error {
	l.say("%s: kubeadm join --control-plane", h)
	if _, err := h.Shell(ctx, line+"\n"+useAdminConf); err != nil {
		return err
	}
	return h.WaitAPIServer(ctx)
}

// WaitAPIServer waits until the host's own API server is ready.
func (h Host) WaitAPIServer(ctx context.Context) error {
	err := WaitFor(ctx, 3*time.Minute, func(ctx context.Context) error {
		_, err := h.Run(ctx, "curl", "--silent", "--show-error", "--fail-with-body", "--max-time", "5",
			"--cacert", layout.ClusterCAFile, "https://"+h.name+":6443/readyz")
		return err
	})
	if err != nil {
		return fmt.Errorf("the API server on %s is not ready: %w", h, err)
	}
	return nil
}

// TokenJoinCommand creates a bootstrap token, and returns the `kubeadm join` line that uses it.
func TokenJoinCommand(ctx context.Context) (string, error) {
	return ControlPlane.Run(ctx, "kubeadm", "token", "create", "--print-join-command")
}

// TokenJoin joins nodes as plain kubeadm does, and waits until they are Ready.
func (l *Lab) TokenJoin(ctx context.Context, nodes ...Host) error {
	line, err := TokenJoinCommand(ctx)
	if err != nil {
		return err
	}
	l.say("joining %v with a token", nodes)
	return joinAll(ctx, nodes, line)
}

func joinAll(ctx context.Context, nodes []Host, line string) error {
	return Each(ctx, nodes, func(ctx context.Context, node Host) error {
		if _, err := node.Shell(ctx, line); err != nil {
			return err
		}
		return node.WaitReady(ctx)
	})
}
