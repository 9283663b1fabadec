//go:build lab && e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/server/rollover"
)

const (
	patiently    = " --wait 4m"
	podManifest  = "/etc/kubernetes/static-pods/kube-apiserver.yaml"
	bothDownFile = "/root/both-down"
)

// replacement is a cluster with two API servers: a unit on cp, and a static pod on cp2.
type replacement struct {
	lab              *lab.Lab
	cp2, worker, off lab.Host
	live             []lab.Host
	began            time.Time
}

// TestCAReplacement follows docs/how-to/replace-ca.md. Certificates last for days, so none is
// replaced, or refused, for its age.
func TestCAReplacement(t *testing.T) {
	r := &replacement{lab: newLab(t), worker: lab.Node(1), cp2: lab.Node(2), off: lab.Node(3)}
	r.live = []lab.Host{cp, r.cp2, r.worker}
	r.build(t)
	for _, step := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"the root is replaced, and its taint renews every certificate", r.replaceRoot},
		{"the cluster CA is replaced", r.replaceClusterCA},
		{"no node was NotReady, and nothing restarted more than once for a change", r.countRestarts},
		{"exec and kube-proxy work", r.useCluster},
		{"a node that was off throughout needs only the join line", r.bringBack},
	} {
		if !t.Run(step.name, step.run) {
			return
		}
	}
}

func (r *replacement) build(t *testing.T) {
	ctx, l := t.Context(), r.lab
	must(t, l.Up(ctx, lab.Cluster{Nodes: 3, NoJoin: true}))
	must(t, l.Enroll(ctx, cp))
	all := append([]lab.Host{r.off}, r.live...)
	for _, h := range all {
		sh(t, h, "mkdir -p "+layout.ConfigDir+"; echo 'restartSpread: 6s' >"+layout.ConfigFile)
	}
	must(t, l.Join(ctx, all...))
	r.startStaticAPIServer(t)
	must(t, r.worker.RunPod(ctx, "web"))
	sh(t, cp, "kubectl -n kube-system rollout status daemonset "+layout.KubeProxyDaemonSet+" --timeout 2m")
	must(t, r.off.Stop(ctx))

	must(t, r.worker.WriteFile(ctx, "/root/watch", fmt.Sprintf(`while sleep 0.5; do
		(: </dev/tcp/%s/6443) || (: </dev/tcp/%s/6443) || date >>%s
	done 2>/dev/null`, cp.Address(), r.cp2.Address(), bothDownFile), 0o644))
	sh(t, r.worker, "touch "+bothDownFile+"; systemd-run --unit watch-api bash /root/watch")
	r.began = time.Now()
}

// startStaticAPIServer runs kubeadm's own manifest. No image has the program, so the pod mounts the host's.
func (r *replacement) startStaticAPIServer(t *testing.T) {
	ctx, l := t.Context(), r.lab
	must(t, r.cp2.CopyClusterCA(ctx))
	must(t, l.PrepareControlPlane(ctx, r.cp2))
	must(t, r.cp2.WriteFile(ctx, lab.KubeadmConfigFile, sh(t, cp, "kubectl -n kube-system get configmap kubeadm-config -o jsonpath={.data.ClusterConfiguration}"), 0o644))
	sh(t, r.cp2, "for phase in 'certs all' 'kubeconfig admin' 'control-plane apiserver'; do kubeadm init phase $phase --config "+lab.KubeadmConfigFile+"; done")
	manifest := strings.NewReplacer(
		"lab.local/kube-apiserver:", "lab.local/kube-proxy:",
		"    volumeMounts:\n", "    volumeMounts:\n    - {name: program, mountPath: /usr/local/bin/kube-apiserver, readOnly: true}\n",
		"  volumes:\n", "  volumes:\n  - {name: program, hostPath: {path: /usr/bin/kube-apiserver}}\n",
	).Replace(sh(t, r.cp2, "cat "+layout.APIServerManifest))
	must(t, r.cp2.WriteFile(ctx, podManifest, manifest, 0o600))
	awaitAPIServer(t, r.cp2)
}

func awaitAPIServer(t *testing.T, h lab.Host) {
	t.Helper()
	eventually(t, 3*time.Minute, "the API server on "+h.String()+" is ready", func(ctx context.Context) error {
		_, err := h.Run(ctx, "curl", "--silent", "--show-error", "--fail", "--max-time", "5", "--cacert", layout.ClusterCAFile, "https://"+h.String()+":6443/readyz")
		return err
	})
}

// expectAnswers shows the certificate in a file of the worker's to both API servers and a kubelet.
func (r *replacement) expectAnswers(t *testing.T, file, apiServers, kubelet string) {
	t.Helper()
	for url, want := range map[string]string{"cp:6443/api": apiServers, r.cp2.String() + ":6443/api": apiServers, r.worker.String() + ":10250/pods": kubelet} {
		eventually(t, 30*time.Second, url+" answers "+want+" to "+file, func(ctx context.Context) error {
			code, err := r.worker.Run(ctx, "curl", "--silent", "--insecure", "--max-time", "5", "--cert", file, "--output", "/dev/null", "--write-out", "%{http_code}", "https://"+url)
			if err != nil {
				return err
			}
			return holds(code, want)
		})
	}
}

// expectGone looks in every CA file of every live host, and in the cluster's own copy.
func (r *replacement) expectGone(t *testing.T, old string) {
	t.Helper()
	texts := map[string]string{"the cluster": sh(t, cp, "kubectl -n kube-system get configmap extension-apiserver-authentication -o jsonpath={.data.client-ca-file}")}
	for _, h := range r.live {
		texts[h.String()] = sh(t, h, "cat "+layout.BundleFile+" "+layout.StateDir+"/*/*.crt; find /etc/kubernetes/pki -name '*ca*.crt' -exec cat {} +")
	}
	for where, text := range texts {
		if !strings.Contains(text, "CERTIFICATE") || strings.Contains(text, old) {
			t.Errorf("%s still holds the old CA, or none at all", where)
		}
	}
}

func rolloverStep(t *testing.T, command string) {
	t.Helper()
	began := time.Now()
	out := sh(t, cp, "spirelet-server "+command+" 2>&1")
	t.Logf("spirelet-server %s (%s)\n%s", command, time.Since(began).Round(time.Second), out)
}

func (r *replacement) replaceRoot(t *testing.T) {
	oldRoot := sh(t, cp, "cat "+layout.RootCertFile)
	sh(t, r.worker, "cp "+layout.KubeletClientFile+" /root/old-svid.pem")
	r.expectAnswers(t, "/root/old-svid.pem", "200", "403")
	serials := map[string]bool{}
	for _, h := range r.live {
		for _, c := range awaitHealthy(t, h, time.Minute).Credentials {
			serials[c.Serial] = true
		}
	}

	sh(t, cp, "spirelet-server root add --yes")
	eventually(t, time.Minute, "the step is refused for the node that is off", func(ctx context.Context) error {
		out, err := cp.Shell(ctx, "! spirelet-server root activate --yes 2>&1")
		must(t, err)
		return holds(out, r.off.String()+": "+layout.BundleFile+" lacks the new CA")
	})
	eventually(t, time.Minute, "its Node is deleted", func(ctx context.Context) error {
		_, err := lab.Kubectl(ctx, "delete", "node", "--ignore-not-found", r.off.String())
		return err
	})
	rolloverStep(t, "root activate --yes"+patiently)
	rolloverStep(t, "root retire --yes"+patiently)

	var status rollover.Status
	must(t, json.Unmarshal([]byte(sh(t, cp, "spirelet-server ca status --json")), &status))
	for _, h := range r.live {
		for _, c := range awaitHealthy(t, h, time.Minute).Credentials {
			if serials[c.Serial] {
				t.Errorf("%s still has its first %s certificate", h, c.Name)
			}
		}
		config := sh(t, h, "cat "+layout.ConfigFile)
		if must(t, holds(config, status.Root.Active[0].Hash.String(), "restartSpread")); strings.Count(config, "sha256:") != 1 {
			t.Errorf("%s pins more than the new root:\n%s", h, config)
		}
	}
	awaitAPIServer(t, cp)
	awaitAPIServer(t, r.cp2)
	r.expectGone(t, oldRoot)
	r.expectAnswers(t, "/root/old-svid.pem", "401", "401")
	r.expectAnswers(t, layout.KubeletClientFile, "200", "403")
	must(t, holds(sh(t, cp, "kubectl exec web -- echo hello from exec"), "hello from exec"))
}

func (r *replacement) replaceClusterCA(t *testing.T) {
	ctx, oldCA := t.Context(), sh(t, cp, "cat "+layout.ClusterCAFile)
	oldAdmin := sh(t, cp, "awk '/client-(certificate|key)-data/ {print $2}' /etc/kubernetes/super-admin.conf | base64 -d")
	must(t, r.worker.WriteFile(ctx, "/root/old-admin.pem", oldAdmin+"\n", 0o600))
	r.expectAnswers(t, "/root/old-admin.pem", "200", "200")
	const rootCAFlag = "sed -i 's|--root-ca-file=.*|--root-ca-file=/etc/kubernetes/pki/%s|' /etc/kubernetes/manifests/kube-controller-manager.yaml"

	sh(t, cp, "kubeadm init phase certs ca --cert-dir /root/new-ca --kubernetes-version $(kubeadm version -o short)")
	_, err := r.cp2.Pipe(ctx, strings.NewReader(sh(t, cp, "tar --create -C /root new-ca")), "tar", "--extract", "-C", "/root")
	must(t, err)
	rolloverStep(t, "cluster-ca add --yes /root/new-ca/ca.crt")
	shFails(t, cp, "spirelet-server cluster-ca ready", "do not switch")
	for _, h := range []lab.Host{cp, r.cp2} {
		sh(t, h, `cd /etc/kubernetes; cat pki/ca.crt /root/new-ca/ca.crt >pki/both-ca.crt
			kubectl --kubeconfig admin.conf config set-cluster kubernetes --embed-certs --certificate-authority pki/both-ca.crt`)
	}
	sh(t, cp, fmt.Sprintf(rootCAFlag, "both-ca.crt"))
	must(t, cp.RestartControlPlane(ctx))
	rolloverStep(t, "cluster-ca ready"+patiently)
	awaitAPIServer(t, cp)
	awaitAPIServer(t, r.cp2)
	shFails(t, cp, "spirelet-server cluster-ca retire --yes --force", "--force cannot skip this")

	const renew = "cp /root/new-ca/ca.crt /root/new-ca/ca.key /etc/kubernetes/pki/; kubeadm certs renew all"
	sh(t, r.cp2, renew+"; mv "+podManifest+" /root/")
	eventually(t, time.Minute, "the static pod has ended", func(ctx context.Context) error {
		_, err := r.cp2.Shell(ctx, "! ps -C kube-apiserver")
		return err
	})
	sh(t, r.cp2, "mv /root/kube-apiserver.yaml "+podManifest)
	awaitAPIServer(t, r.cp2)
	sh(t, cp, renew+"; systemctl restart kube-apiserver kube-controller-manager kube-scheduler")
	awaitAPIServer(t, cp)

	rolloverStep(t, "cluster-ca retire --yes"+patiently)
	sh(t, cp, fmt.Sprintf(rootCAFlag, "ca.crt"))
	must(t, cp.RestartControlPlane(ctx))
	for _, h := range []lab.Host{cp, r.cp2} {
		sh(t, h, "rm /etc/kubernetes/pki/both-ca.crt")
		awaitAPIServer(t, h)
	}
	r.expectGone(t, oldCA)
	r.expectAnswers(t, "/root/old-admin.pem", "401", "401")
	held, err := certset.Parse([]byte(sh(t, cp, "cat "+layout.APIServerCAFile)))
	if must(t, err); len(held) != 2 {
		t.Errorf("the API server trusts %d CAs, want the cluster CA and the root", len(held))
	}
}

func (r *replacement) countRestarts(t *testing.T) {
	expect := func(h lab.Host, unit, text string, want int) {
		lines, err := h.JournalLines(t.Context(), unit, r.began, text)
		if must(t, err); len(lines) != want {
			t.Errorf("%s: want %d lines of %s with %q, got:\n%s", h, want, unit, text, strings.Join(lines, "\n"))
		}
	}
	for _, h := range r.live {
		if lines, err := h.NotReady(t.Context(), r.began); err != nil || len(lines) > 0 {
			t.Errorf("%s was not Ready: %v, %v", h, lines, err)
		}
		expect(h, layout.KubeletUnit, "systemd[1]: Started", 3) // the new root's certificate, a CA added, a CA removed
		expect(h, layout.DaemonUnit, "restarting kube-proxy", 2)
		eventually(t, time.Minute, "kube-proxy on "+h.String()+" runs, after two restarts", func(ctx context.Context) error {
			out, err := cp.Shell(ctx, "kubectl -n kube-system get pods -l k8s-app="+layout.KubeProxyDaemonSet+" --field-selector spec.nodeName="+h.String()+
				" -o jsonpath='{.items[*].status.containerStatuses[*].restartCount} {.items[*].status.containerStatuses[*].ready}'")
			if err == nil && out != "2 true" {
				err = fmt.Errorf("restarts and readiness: %s", out)
			}
			return err
		})
	}
	// Each CA was added and removed. The operator restarted once more.
	expect(cp, "kube-apiserver", "systemd[1]: Started", 5)
	expect(r.cp2, layout.DaemonUnit, "restarting the API server", 4)
	if times := sh(t, r.worker, "systemctl is-active --quiet watch-api; cat "+bothDownFile); times != "" {
		t.Errorf("both API servers were down at:\n%s", times)
	}
}

func (r *replacement) useCluster(t *testing.T) {
	for _, h := range []lab.Host{cp, r.cp2} {
		must(t, holds(sh(t, cp, "kubectl --server https://"+h.String()+":6443 exec web -- echo hello from exec"), "hello from exec"))
	}
	address := sh(t, cp, "kubectl expose pod web --port 80 --target-port 8080 -o jsonpath={.spec.clusterIP}")
	eventually(t, time.Minute, "a new Service answers", func(ctx context.Context) error {
		page, err := r.worker.Run(ctx, "curl", "--silent", "--show-error", "--max-time", "2", address)
		if err != nil {
			return err
		}
		return holds(page, "hello from web")
	})
	for _, h := range r.live {
		if warnings := awaitHealthy(t, h, time.Minute).Warnings; len(warnings) > 0 {
			t.Errorf("%s: %+v", h, warnings)
		}
	}
}

func (r *replacement) bringBack(t *testing.T) {
	ctx, l := t.Context(), r.lab
	must(t, r.off.Start(ctx))
	eventually(t, time.Minute, "it says that it does not know the server", func(ctx context.Context) error {
		current, err := r.off.Status(ctx)
		if err != nil {
			return err
		}
		return holds(fmt.Sprint(current.Problems), "unknown authority", "join-command")
	})
	must(t, l.Join(ctx, r.off))
	must(t, r.off.RunPod(ctx, "late"))
	eventually(t, time.Minute, "exec works there", func(ctx context.Context) error {
		_, err := lab.Kubectl(ctx, "exec", "late", "--", "true")
		return err
	})
}
