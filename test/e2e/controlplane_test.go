//go:build lab && e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/server/kubeadmconfig"
)

var controlPlaneClients = []identity.Role{kubeadmconfig.ControllerManager, kubeadmconfig.Scheduler, kubeadmconfig.KubeletClient, kubeadmconfig.EtcdClient}

// TestControlPlaneOnSVIDs follows docs/how-to/control-plane.md, with certificates that last a minute.
func TestControlPlaneOnSVIDs(t *testing.T) {
	ctx, l, node := t.Context(), newLab(t), lab.Node(1)
	must(t, l.Up(ctx, lab.Cluster{Nodes: 1, TTL: time.Minute, ServingTTL: 3 * time.Minute / 2}))
	must(t, l.Enroll(ctx, cp))
	must(t, l.Join(ctx, cp))
	must(t, node.RunPod(ctx, "web"))
	turnIdentitiesOn(t, l, cp)
	// Without kubeadm's files, nothing can fall back on them.
	const kubeadms = "controller-manager.conf scheduler.conf pki/apiserver-kubelet-client.key pki/apiserver-etcd-client.key"
	sh(t, cp, "tar --create --file /root/kubeadms.tar --remove-files --directory /etc/kubernetes "+kubeadms)
	// While that is enforced, no kubelet's CSR gets as far as the controller-manager.
	must(t, lab.AllowTokens(ctx))
	on := time.Now()

	together(t, map[string]func(*testing.T){
		"the four run through three expiries, and the leases stay": func(t *testing.T) {
			before := awaitLeases(t, on)
			for range 3 {
				var last time.Time
				for _, role := range controlPlaneClients {
					if end := credential(t, awaitHealthy(t, cp, time.Minute), role).NotAfter; end.After(last) {
						last = end
					}
				}
				awaitExpiry(t, last)
			}
			if after := awaitLeases(t, time.Now()); after != before {
				t.Errorf("the leases were\n%s\nand are\n%s", before, after)
			}
			if refused, err := cp.Unauthorized(ctx, on); err != nil || len(refused) > 0 {
				t.Errorf("the API server answered 401: %v\n%s", err, strings.Join(refused, "\n"))
			}
			expectWorkingControlPlane(t, "after-expiry")
		},
		"etcd accepts one SVID only":                         testEtcdClients,
		"the controller-manager still signs a CSR":           testCSRIsSigned,
		"a program gets its own identity and not the node's": func(t *testing.T) { testDirectIdentity(t, node) },
	})

	inTurn(t, "it starts by itself after everything was off past every lifetime", func(t *testing.T) {
		must(t, cp.Stop(ctx))
		must(t, node.Stop(ctx))
		awaitExpiry(t, time.Now().Add(3*time.Minute/2))
		started := time.Now()
		must(t, lab.Each(ctx, []lab.Host{cp, node}, func(ctx context.Context, h lab.Host) error { return h.Start(ctx) }))
		awaitLeases(t, started)
		t.Logf("both leases are renewed %v after the power came back", time.Since(started).Round(time.Second))
		awaitHealthy(t, cp, time.Minute)
		expectWorkingControlPlane(t, "after-outage")
	})
	sh(t, cp, "tar --extract --file /root/kubeadms.tar --directory /etc/kubernetes")
	inTurn(t, "kubeadm certs renew all touches nothing of ours, and keeps the name that etcd asks for", func(t *testing.T) {
		const ours = "cat " + layout.KubeletKubeconfig + " " + layout.APIServerCAFile + " " + layout.ControllerManagerKubeconfig + " " + layout.SchedulerKubeconfig
		before, health := sh(t, cp, ours), sh(t, cp, "cat "+etcdPKI+"healthcheck-client.crt")
		t.Log(sh(t, cp, "kubeadm certs renew all"))
		if health == sh(t, cp, "cat "+etcdPKI+"healthcheck-client.crt") {
			t.Fatal("nothing was renewed")
		}
		restartStaticPods(t, cp, "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
		expectSame(t, "our files", before, sh(t, cp, ours))
		must(t, holds(sh(t, cp, callEtcd(etcdPKI+"healthcheck-client.crt", etcdPKI+"healthcheck-client.key")), "etcdserver"))
		expectOnSVIDs(t, cp)
		expectWorkingControlPlane(t, "after-renewal")
	})
	inTurn(t, "the printed steps take it off SVIDs, and it then needs none of their files", func(t *testing.T) {
		reconfigure(t, l, "--identity none", cp)
		stay := strings.NewReplacer(layout.APIServerCAFile, "", layout.AuthorizationFile, "")
		if args := sh(t, cp, "ps -ww -o args= -C etcd,kube-apiserver,kube-controller-manager,kube-scheduler"); strings.Contains(stay.Replace(args), "spirelet") {
			t.Errorf("the control plane runs as:\n%s", args)
		}
		expectWorkingControlPlane(t, "off-svids")
	})
}

func appendExample(t *testing.T, h lab.Host, name, path string, replacements ...string) {
	example, err := os.ReadFile("../../deploy/examples/control-plane/" + name)
	must(t, err)
	_, err = h.Pipe(t.Context(), strings.NewReader(strings.NewReplacer(replacements...).Replace(string(example))), "tee", "--append", path)
	must(t, err)
}

func writeControlPlaneOutputs(t *testing.T, h lab.Host) {
	sh(t, cp, "spirelet-server enroll "+h.String()+" --replace --identity controller-manager,scheduler,apiserver-kubelet-client,apiserver-etcd-client")
	appendExample(t, h, "config.yaml", layout.ConfigFile, "10.0.0.1", h.Address())
	sh(t, h, "spirelet config apply")
}

func turnIdentitiesOn(t *testing.T, l *lab.Lab, hosts ...lab.Host) {
	const flags = "--identity all --check"
	appendExample(t, cp, "policy.yaml", layout.PolicyFile)
	awaitMirrorPods(t)
	shFails(t, cp, "spirelet-server kubeadm-config --running "+flags, "scheduler/kubeconfig: no such file", "healthcheck-client.crt lacks the name")
	for _, h := range hosts {
		writeControlPlaneOutputs(t, h)
		sh(t, h, "spirelet control-plane prepare-etcd")
	}
	for _, h := range hosts {
		eventually(t, time.Minute, "the outputs are on "+h.String(), func(ctx context.Context) error {
			_, err := h.Shell(ctx, "spirelet-server kubeadm-config --running "+flags)
			return err
		})
	}
	began := time.Now()
	reconfigure(t, l, flags, hosts...)
	t.Logf("the printed steps took %s", time.Since(began).Round(time.Second))
	for _, h := range hosts {
		must(t, holds(sh(t, h, "ps -ww -o args= -C etcd,kube-apiserver,kube-controller-manager,kube-scheduler"), identity.EtcdClientName,
			layout.APIServerEtcdClientFile, layout.APIServerKubeletClientFile, layout.ControllerManagerKubeconfig, layout.SchedulerKubeconfig))
	}
}

// restartStaticPods does so as kubeadm's documentation says: by moving their manifests away, and back.
func restartStaticPods(t *testing.T, h lab.Host, names ...string) {
	t.Helper()
	files := strings.Join(names, ".yaml ") + ".yaml"
	sh(t, h, "cd /etc/kubernetes/manifests; mv "+files+" /root")
	eventually(t, 2*time.Minute, "the static pods have ended", func(ctx context.Context) error {
		_, err := h.Shell(ctx, "! ps -C "+strings.Join(names, ","))
		return err
	})
	sh(t, h, "mv "+files+" /etc/kubernetes/manifests")
	must(t, h.WaitAPIServer(t.Context()))
}

// awaitLeases waits until both leases were renewed since a time, and returns
// what would differ had either changed hands.
func awaitLeases(t *testing.T, since time.Time) (holders string) {
	t.Helper()
	eventually(t, 3*time.Minute, "both leases are renewed", func(ctx context.Context) error {
		out, err := lab.Kubectl(ctx, "get", "lease", "--namespace=kube-system", "--request-timeout=5s", "kube-controller-manager", "kube-scheduler",
			`--output=jsonpath={range .items[*]}{.spec.renewTime} {.spec.holderIdentity} {.spec.acquireTime} {.spec.leaseTransitions}{"\n"}{end}`)
		holders = ""
		for line := range strings.Lines(out) {
			text, holder, _ := strings.Cut(line, " ")
			if renewed, _ := time.Parse(time.RFC3339, text); renewed.Before(since) {
				return fmt.Errorf("it has %s", line)
			}
			holders += holder
		}
		return err
	})
	return holders
}

// expectWorkingControlPlane needs all four: a Deployment's pod is made, scheduled, stored and reached.
func expectWorkingControlPlane(t *testing.T, name string) {
	t.Helper()
	sh(t, cp, fmt.Sprintf("kubectl create deployment %s --image %s -- sh -c 'echo hello from the log; exec sleep 1000'\n"+
		"kubectl rollout status deployment/%[1]s --timeout 2m", name, lab.BusyboxImage))
	// The API server looks at its file every five minutes, and at each new connection, such as exec makes.
	eventually(t, time.Minute, "exec and logs work", func(ctx context.Context) error {
		out, err := cp.Shell(ctx, "kubectl exec deployment/"+name+" -- echo hello from exec; kubectl logs deployment/"+name)
		if err != nil {
			t.Log(err)
			return err
		}
		return holds(out, "hello from exec", "hello from the log")
	})
}

const etcdPKI = layout.PKIDir + "/etcd/"

func callEtcd(cert, key string) string {
	return "curl --silent --show-error --cacert " + etcdPKI + "ca.crt --cert " + cert + " --key " + key + " https://127.0.0.1:2379/version"
}

func testEtcdClients(t *testing.T) {
	must(t, holds(sh(t, cp, callEtcd(layout.APIServerEtcdClientFile, layout.APIServerEtcdClientFile)), "etcdserver"))
	must(t, holds(sh(t, cp, callEtcd(etcdPKI+"healthcheck-client.crt", etcdPKI+"healthcheck-client.key")), "etcdserver"))

	sh(t, cp, "mkdir /root/foreign; /usr/local/lib/spirelet/spire-server x509 mint -socketPath "+layout.AdminSocket+
		" -spiffeID spiffe://"+lab.TrustDomain+"/foreign -dns "+identity.EtcdClientName+" -write /root/foreign")
	since := time.Now()
	shFails(t, cp, callEtcd("/root/foreign/svid.pem", "/root/foreign/key.pem"))
	others := []string{layout.KubeletClientFile, layout.KubeletServingFile, layout.KubeProxyClientFile, layout.APIServerKubeletClientFile}
	for _, file := range others {
		shFails(t, cp, callEtcd(file, file))
	}
	eventually(t, 10*time.Second, "etcd has logged each refusal", func(ctx context.Context) error {
		lines, err := cp.ContainerLog(ctx, "etcd", since, "client certificate authentication failed")
		if err == nil && len(lines) != len(others)+1 {
			err = fmt.Errorf("it has %q", lines)
		}
		return err
	})
}

// testCSRIsSigned uses an administrator's request for a kubelet, which the controller-manager approves as well.
func testCSRIsSigned(t *testing.T) {
	sh(t, cp, `request=$(openssl req -new -newkey ed25519 -nodes -keyout /root/csr.key -subj /O=system:nodes/CN=system:node:token-node | base64 -w0)
		kubectl create -f - <<-EOF
		{"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": "signed"},
		"spec": {"request": "$request", "signerName": "kubernetes.io/kube-apiserver-client-kubelet", "usages": ["digital signature", "client auth"]}}
		EOF
		kubectl wait csr/signed --for 'jsonpath={.status.certificate}' --timeout 90s`)
}

func testDirectIdentity(t *testing.T, node lab.Host) {
	fetch := func(unit string) string {
		return "systemd-run --quiet --pipe --collect --uid nobody --unit " + unit + " /usr/local/lib/spirelet/spire-agent api fetch x509 -socketPath " + layout.WorkloadSocket
	}
	shFails(t, node, fetch("exporter"), "permission denied")

	// The control plane's example ends the file, inside identities.
	sh(t, cp, `echo '  - {name: exporter, user: exporter, selectors: ["systemd:id:exporter.service", "unix:user:nobody"]}' >>`+layout.PolicyFile+`
		spirelet-server enroll `+node.String()+` --replace --identity exporter`)
	var fetched string
	eventually(t, time.Minute, "the program has its SVID", func(ctx context.Context) (err error) {
		fetched, err = node.Shell(ctx, fetch("exporter"))
		return err
	})
	must(t, holds(fetched, "Received 1 svid", "/spirelet/node/"+node.String()+"/exporter"))
	shFails(t, node, fetch("another"), "no identity issued")

	within := sh(t, node, "setpriv --reuid nobody --regid nogroup --clear-groups find "+layout.RunDir+" -mindepth 1 '(' -readable -o -writable -o -executable ')' 2>/dev/null || true")
	if within != layout.RunDir+"/workload" {
		t.Errorf("another user can get at:\n%s", within)
	}
	for _, c := range awaitHealthy(t, node, time.Minute).Credentials {
		if c.Name == "exporter" {
			t.Error("the daemon has the program's identity")
		}
	}
}
