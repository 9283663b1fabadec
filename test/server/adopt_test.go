//go:build lab

package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/hostprep"
	"github.com/spirelet/spirelet/internal/node/restart"
	"github.com/spirelet/spirelet/internal/protocol/verifyrequest"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/processtest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/attest"
)

// tokenCluster is a real API server with the stored configuration and the manifest that real kubeadm
// writes. Its host cp1 has a made-up kubelet, which starts a made-up process for each new manifest.
type tokenCluster struct {
	*kubetest.Cluster
	t      *testing.T
	server *spiretest.Server
	cp1    layout.Root
}

const handAddedFlag = "--event-ttl=7h"

func newTokenCluster(t *testing.T) *tokenCluster {
	if os.Geteuid() != 0 {
		t.Skip("kubeadm --rootfs needs root; run `make test`")
	}
	c := &tokenCluster{Cluster: kubetest.Start(t, kubetest.Options{}), t: t, cp1: layout.Root(t.TempDir())}
	c.server = spiretest.Start(t, "--api-server", c.URL, "--cluster-ca", c.ServerCAFile, "--ttl", "2h")
	must(t, os.WriteFile(c.server.Root.Path("kubeconfig"), c.Kubeconfig(kubetest.Admin), 0o600))
	c.Kubectl("", "-n kube-system create configmap kube-root-ca.crt --from-file=ca.crt="+c.ServerCAFile)

	manifest := strings.Replace(c.kubeadmManifest(clusterConfiguration+"kubernetesVersion: v"+kubetest.Version()+"\n"), "    image: ", "    - "+handAddedFlag+"\n    image: ", 1)
	c.kubeadm("init phase upload-config kubeadm --kubeconfig " + c.AdminFile + " --config " + c.cp1.Path("/render/kubeadm.yaml"))
	c.put(layout.APIServerManifest, manifest)
	c.put(layout.ClusterCAFile, string(c.ServerCA.PEM))
	c.put("/etc/kubernetes/admin.conf", string(c.Kubeconfig(kubetest.Admin)))
	c.put(layout.ConfigFile, "restartSpread: 1s\n")
	c.put(layout.KubeletConfigFile, "staticPodPath: "+layout.ManifestDir)
	c.addHost("cp1", manifest)

	processtest.Start(t, c.cp1, processtest.Process{Args: []string{"kubelet", "--config=" + layout.KubeletConfigFile}})
	var kubelet sync.WaitGroup
	kubelet.Go(func() {
		var running []string
		for end := func() {}; retry.Sleep(t.Context(), 50*time.Millisecond); {
			if args := controlplane.ReadManifest(c.cp1).Args(); !slices.Equal(args, running) {
				end()
				running, end = args, processtest.Start(t, c.cp1, processtest.Process{Args: args, Age: time.Hour, InnerPID: 1, Mounts: processtest.PodMounts(processtest.StaticPodUID, args[0])})
			}
		}
	})
	t.Cleanup(kubelet.Wait)
	return c
}

func (c *tokenCluster) put(path, text string) {
	_, err := atomicfile.Ensure(c.cp1.Path(path), []byte(text), 0o600, 0o755)
	must(c.t, err)
}

func (c *tokenCluster) kubeadm(line string) {
	c.t.Helper()
	cmd := exec.Command(kubetest.Program(c.t, "kubeadm"), words(line)...)
	cmd.Env = []string{} // kubeadm copies proxy variables into the pods
	if out, err := cmd.CombinedOutput(); err != nil {
		c.t.Fatalf("kubeadm %s: %v\n%s", line, err, out)
	}
}

// kubeadmManifest returns the manifest that kubeadm writes from a ClusterConfiguration, on the real API server's port.
func (c *tokenCluster) kubeadmManifest(config string) string {
	server, err := url.Parse(c.URL)
	must(c.t, err)
	c.put("/render/kubeadm.yaml", config+"\n---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n"+
		"localAPIEndpoint: {advertiseAddress: 192.0.2.1, bindPort: "+server.Port()+"}\nnodeRegistration: {name: cp1, criSocket: 'unix:///none'}\n")
	c.kubeadm("init phase control-plane apiserver --config /kubeadm.yaml --rootfs " + c.cp1.Path("/render"))
	text, err := os.ReadFile(c.cp1.Path("/render" + layout.APIServerManifest))
	must(c.t, err)
	// The join line dials this address, so it must be the test's own.
	return strings.Replace(string(text), "endpoint: 192.0.2.1:", "endpoint: 127.0.0.1:", 1)
}

// addHost makes a control-plane Node and its mirror pod. The Node has no address, so nothing dials its kubelet.
func (c *tokenCluster) addHost(name, manifest string) {
	c.Kubectl(fmt.Sprintf("apiVersion: v1\nkind: Node\nmetadata: {name: %s, labels: {%s: ''}}\n", name, layout.ControlPlaneLabel), "create -f -")
	c.addMirrorPod(cluster.APIServerPod, name, manifest)
}

func (c *tokenCluster) addMirrorPod(pod, node, manifest string) {
	c.Kubectl(strings.NewReplacer("\n  annotations:\n", "\n  annotations:\n    kubernetes.io/config.mirror: hash\n",
		"\n  name: "+pod+"\n", "\n  name: "+pod+"-"+node+"\n", "\nspec:\n", "\nspec:\n  nodeName: "+node+"\n").Replace(manifest), "create --validate=false -f -")
}

func (c *tokenCluster) stored() string {
	return c.Kubectl("", "-n kube-system get configmap kubeadm-config -o jsonpath={.data.ClusterConfiguration}")
}

func (c *tokenCluster) roots() certset.Set {
	root, err := host.ReadRoot(c.server.Root)
	must(c.t, err)
	return certset.Set{root}
}

// line is what the join line does on cp1 before it touches the kubelet.
func (c *tokenCluster) line(dryRun bool) (hostprep.Host, error) {
	h := hostprep.Host{Root: c.cp1, Out: c.t.Output(), DryRun: dryRun, WriteFiles: func(_ context.Context, clusterCAFile string) error {
		trust, err := controlplane.ReadTrust(c.cp1, clusterCAFile)
		must(c.t, err)
		trust.Roots = c.roots()
		_, err = trust.Write(c.cp1)
		must(c.t, err)
		_, err = authorizer.Prepare(c.cp1, authorizer.Options{})
		return err
	}}
	return h, h.Prepare(c.t.Context(), attest.Grant{Node: "cp1"})
}

// expectWhatAnUpgradeWrites compares cp1's flags with those that kubeadm makes of the stored configuration.
func (c *tokenCluster) expectWhatAnUpgradeWrites(parts ...string) {
	c.t.Helper()
	c.kubeadmManifest(c.stored())
	edited, upgraded := controlplane.ReadManifest(c.cp1).Args(), controlplane.ReadManifest(layout.Root(c.cp1.Path("/render"))).Args()
	contains(c.t, strings.Join(edited, " "), parts...)
	if slices.Sort(edited); !slices.Equal(edited, slices.Sorted(slices.Values(upgraded))) {
		c.t.Errorf("the manifest has\n%q\nand an upgrade would write\n%q", edited, upgraded)
	}
}

func TestAdoptTheLineAndFinishLeaveWhatAnUpgradeWouldWrite(t *testing.T) {
	c := newTokenCluster(t)
	policies := func() string { return c.Kubectl("", "get validatingadmissionpolicies -o name") }
	before := c.stored()
	if _, err := c.line(false); !strings.Contains(hint.Of(err), "spirelet-server adopt") {
		t.Errorf("before adopt, the line gave %v", err)
	}
	c.kubeadm("init phase etcd local --config /kubeadm.yaml --rootfs " + c.cp1.Path("/render"))
	etcd, err := os.ReadFile(c.cp1.Path("/render" + controlplane.EtcdManifest))
	must(t, err)
	c.addMirrorPod("etcd", "cp1", strings.Replace(string(etcd), "    image: ", "    - --quota-backend-bytes=8589934592\n    env: [{name: GOGC, value: '50'}]\n    image: ", 1))
	c.server.MustFail(words("adopt"), "carried over from the manifests of etcd: --quota-backend-bytes", "will not: cp1: etcd has the variable GOGC")
	c.server.MustFail(words("adopt --finish"), "begin with `spirelet-server adopt`")
	c.server.MustFail(words("adopt"), "will end within 2h", "Cap service account tokens?", "nothing was changed")
	c.server.MustFail(words("adopt --yes --trust-domain other"), "has --trust-domain "+spiretest.TrustDomain)
	contains(t, c.server.Must("adopt", "--dry-run"), layout.AuthorizationFile)
	if c.stored() != before || policies() != "" {
		t.Fatal("the cluster was changed")
	}

	for range 2 {
		contains(t, c.server.Must("adopt", "--yes"), "spirelet-server enroll cp1 --ek HASH --address IP --control-plane", "\n  "+c.server.Must("join-command"))
	}
	contains(t, c.stored(), "quota-backend-bytes", "8589934592")
	if got := policies(); !strings.Contains(got, layout.NoCSRPolicy) || strings.Contains(got, "spirelet-enforce") {
		t.Errorf("until the end, tokens must work and SVIDs make no CSR:\n%s", got)
	}

	if _, err := c.line(true); err != nil || controlplane.ManifestUsesCAFile(c.cp1) || c.cp1.Has(layout.APIServerCAFile) {
		t.Fatalf("the dry run changed something, or failed: %v", err)
	}
	manifest, err := os.ReadFile(c.cp1.Path(layout.APIServerManifest))
	must(t, err)
	c.addHost("cp2", string(manifest))
	// Any node may create a mirror pod, but none can give itself the label.
	c.addHost("worker", string(manifest))
	c.Kubectl("", "label node worker "+layout.ControlPlaneLabel+"-")
	h, err := c.line(false)
	waiting, _ := errors.AsType[*hostprep.Waiting](err)
	if waiting == nil || !slices.Equal(waiting.Hosts, []string{"cp2"}) {
		t.Fatalf("the line did not wait for cp2 alone: %v", err)
	}
	c.Kubectl("", "delete node worker")
	c.expectWhatAnUpgradeWrites(handAddedFlag, "--authorization-config=", "--service-account-max-token-expiration=2h")
	c.TrustClients(c.roots().PEM())
	if needed, err := h.Await(t.Context(), waiting); !needed || err != nil {
		t.Fatal(needed, err)
	}
	// A host that has begun to back out keeps its flags, and needs the deny list again.
	_, err = authorizer.Stop(c.cp1)
	must(t, err)
	_, err = c.line(false)
	must(t, err)
	if stopped, err := authorizer.Stop(c.cp1); !stopped || err != nil {
		t.Errorf("the line left the deny list out: %v", err)
	}

	before = c.stored()
	c.server.MustFail(words("adopt --finish --except cp2"), "cp1", "Run the join line on each")
	if c.stored() != before {
		t.Error("a refused --finish changed the configuration")
	}
	contains(t, c.server.Must(words("adopt --finish --except cp1,cp2")...), "the adoption is finished")
	contains(t, policies(), "spirelet-enforce")

	// cp1's daemon has only a node's rights.
	daemon := func(mayRestart bool) (stop func()) {
		ctx, cancel := context.WithCancel(t.Context())
		lock := controlplane.NewRestartLock(c.cp1, restart.Host{}, 0, func() (*kubeapi.Client, string, error) {
			pem := c.CA.Issue(time.Hour, "system:node:cp1", "system:nodes", "spirelet:nodes", "spirelet:node:cp1")
			pair, err := tls.X509KeyPair(pem, pem)
			must(t, err)
			api, err := kubeapi.New(c.URL, c.ServerCA.PEM, &pair)
			return api, "cp1", err
		})
		var running sync.WaitGroup
		running.Go(func() {
			(&controlplane.VerifyRequests{Lock: lock, Log: slog.New(slog.NewTextHandler(t.Output(), nil)), MayRestart: mayRestart}).Run(ctx)
		})
		return func() { cancel(); running.Wait() }
	}
	client, err := cluster.Connect(c.AdminFile)
	must(t, err)
	stop := daemon(false)
	if err := client.VerifyKubelets(t.Context(), []string{"cp1"}, t.Logf); err == nil || !strings.Contains(err.Error(), "cp1: apiServer.restart is off") {
		t.Errorf("got %v", err)
	}
	stop()
	defer daemon(true)()
	must(t, client.VerifyKubelets(t.Context(), []string{"cp1"}, t.Logf))
	c.expectWhatAnUpgradeWrites(handAddedFlag, "--kubelet-certificate-authority=")
	if left := c.Kubectl("", "-n kube-system get configmaps,nodes -o yaml"); strings.Contains(left, verifyrequest.Annotation) || strings.Contains(left, "holder: cp1") {
		t.Errorf("the request, an answer or the lock is left:\n%s", left)
	}
}

func TestAdoptRefusesTheServerOfAnotherCluster(t *testing.T) {
	c := newTokenCluster(t)
	must(t, os.WriteFile(c.cp1.Path("/other.crt"), c.CA.PEM, 0o600))
	c.Kubectl("", "-n kube-system delete configmap kube-root-ca.crt")
	c.Kubectl("", "-n kube-system create configmap kube-root-ca.crt --from-file=ca.crt="+c.cp1.Path("/other.crt"))
	c.server.MustFail(words("adopt --yes"), "is that of another cluster")

	// With no server yet, a dry run shows the defaults.
	fresh := c.server.Command(words("adopt --dry-run --address 127.0.0.1:1")...)
	fresh.Env = append(fresh.Env, "SPIRELET_TEST_ROOT="+t.TempDir())
	out, err := fresh.CombinedOutput()
	must(t, err)
	contains(t, string(out), "adopting the cluster at "+c.URL, "trust domain cluster-127-0-0-1", "will end within 4d")
}
