//go:build lab

package initcluster

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/initcluster/initconfig"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

func TestADryRunShowsWhatKubeadmMakesOfEachFlagAndChangesNothing(t *testing.T) {
	w := newWorld(t)
	f := &w.options.Flags
	f.BindPort, f.PodCIDR, f.ServiceCIDR, f.DNSDomain, f.ImageRepository = 7443, "10.244.0.0/16", "10.97.0.0/16", "corp.local", "mirror.example"
	f.ExtraSANs, f.CertDir, f.Patches, f.FeatureGates = []string{"api.example"}, "/srv/pki", t.TempDir(), []string{"RootlessControlPlane=false"}
	f.IgnorePreflightErrors, f.SkipPhases = []string{"Swap"}, []string{"addon/kube-proxy"}
	w.options.File, w.options.DryRun, w.options.Server = initconfig.File{}, true, serverconn.Target{Address: w.server.Address}
	before := w.files()
	printed := w.succeeds("for the trust domain cluster-127-0-0-1")
	if after := w.files(); after != before {
		t.Errorf("the files changed from\n%s\nto\n%s", before, after)
	}
	if left, _ := filepath.Glob(w.root.Path("/run/spirelet-init-*")); len(left) > 0 {
		t.Errorf("/run has %v", left)
	}

	_, config, _ := strings.Cut(printed, "`kubeadm init` with:\n")
	w.put("/shown.yaml", config)
	m := &maker{root: w.root, out: t.Output(), workDir: t.TempDir(), environment: os.Environ()}
	read, err := m.capture(t.Context(), kubeadmProgram, "config", "migrate", "--old-config", w.root.Path("/shown.yaml"))
	w.must(err)
	w.holds(string(read), "bindPort: 7443", "podSubnet: 10.244.0.0/16", "serviceSubnet: 10.97.0.0/16", "dnsDomain: corp.local", "imageRepository: mirror.example",
		"- api.example", "certificatesDir: /srv/pki", "directory: "+f.Patches, "RootlessControlPlane: false", "- Swap", "- addon/kube-proxy", "name: cp1", "ttl: 1ns",
		"controlPlaneEndpoint: "+f.ControlPlaneEndpoint, "advertiseAddress: "+f.AdvertiseAddress, "value: "+f.AdvertiseAddress, "criSocket: "+f.CRISocket,
		layout.APIServerCAFile, layout.AuthorizationFile, "kubelet-certificate-authority", "service-account-max-token-expiration")
	w.holds(w.read("/calls"), "--kube-proxy=false", "preflight --dry-run")
}

func TestWhatWouldFailOrHarmIsRefusedBeforeTheFirstChange(t *testing.T) {
	w := newWorld(t)
	w.options.Flags.IgnorePreflightErrors = []string{"all"} // none of this relies on kubeadm's checks
	for path, want := range map[string]string{
		layout.APIServerManifest: "has a control plane already", layout.KubeletKubeconfig: "is a node of a cluster", layout.KubeletConfigFile: "is a node of a cluster",
		layout.KubeletDropIn: "run `spirelet leave`", "/var/lib/etcd/member": "data of an earlier cluster", "/fail-preflight": "nothing was changed",
	} {
		w.put(path, "")
		w.refuses(want)
		w.remove(path)
	}

	cluster := httptest.NewTLSServer(http.NotFoundHandler())
	defer cluster.Close()
	usual := w.options
	for want, change := range map[string]func(*Options){
		"a server answers at":    func(o *Options) { o.Flags.ControlPlaneEndpoint = cluster.Listener.Addr().String() },
		"cannot have its port":   func(o *Options) { o.Server.Address = cluster.Listener.Addr().String() },
		"is on no interface":     func(o *Options) { o.Flags.NodeIP = "203.0.113.9" },
		"does not accept the":    func(o *Options) { o.Flags.PodCIDR = "everything" },
		"registers no Node with": func(o *Options) { o.Flags.NodeName = strings.Repeat("a.", 40) + "a" },
		"reading the patches":    func(o *Options) { o.Flags.Patches = w.root.Path("absent") },
	} {
		change(&w.options)
		w.refuses(want)
		w.options = usual
	}

	w.configure("apiServer: {extraVolumes: [{name: audit, hostPath: /etc/audit.yaml, mountPath: /etc/audit.yaml, pathType: File}]}\n")
	w.refuses("/etc/audit.yaml, which does not exist")
	w.configure("controlPlaneEndpiont: typo\n")
	w.refuses("controlPlaneEndpiont")

	w.configure("")
	w.server.Must("init", "--no-start", "--trust-domain", spiretest.TrustDomain, "--address", w.server.Address, "--api-server", "https://127.0.0.1:1")
	w.refuses("is that of the cluster at https://127.0.0.1:1")
}

func TestAnExternalEtcdMustHoldNoCluster(t *testing.T) {
	w := newWorld(t)
	// One that takes SVIDs has no JSON gateway.
	etcd := kubetest.StartEtcd(t, "http", "--enable-grpc-gateway=false")
	external := fmt.Sprintf("etcd: {external: {endpoints: [%q]}}\n", etcd)
	w.options.DryRun = true
	w.configure(external)
	w.succeeds()
	conn, err := grpc.NewClient(strings.TrimPrefix(etcd, "http://"), grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	w.must(err)
	defer conn.Close()
	w.must(conn.Invoke(t.Context(), "/etcdserverpb.KV/Put", wrapperspb.Bytes([]byte("/registry/namespaces/kube-system")), new(emptypb.Empty)))
	w.refuses("holds a cluster already")
	w.configure(external + "apiServer: {extraArgs: [{name: etcd-prefix, value: /second}]}\n")
	w.succeeds()
	w.configure(fmt.Sprintf("etcd: {external: {endpoints: [%q]}}\n", "http://"+spiretest.FreeAddress(t)))
	w.refuses("cannot tell whether etcd holds a cluster")
}

func TestInitKilledAtEachStepIsFinishedByTheNextRun(t *testing.T) {
	w := newWorld(t)
	api := w.startAPIServer()
	w.configure("apiServer: {extraArgs: [{name: authorization-mode, value: \"RBAC,Node\"}]}\n")
	kill := func(step, ran string) {
		t.Helper()
		w.killAt = step
		if printed, err := w.run(); !errors.Is(err, errKilled) || steps(printed) != ran {
			t.Fatalf("killed at %s, it should have run %q:\n%s", step, ran, printed)
		}
	}
	// killedInKubeadm leaves what a kill between the creation of a key's file and its first write does.
	killedInKubeadm := func(phase, key, missing string) {
		w.put(journalFile, w.read("/journal-during-"+phase))
		w.put(key, "")
		w.remove(missing)
	}

	kill("server", "check images ca")
	killedInKubeadm("certs", layout.ClusterCAKeyFile, layout.ClusterCAFile)
	kill("enroll", "check images ca server")
	ca := w.read(layout.ClusterCAKeyFile)
	kill("certificates", "check images ca server enroll attest prepare")
	w.options.Flags.ExtraSANs = []string{"api.example"} // no certificate holds the settings yet
	kill("kubeadm", "check images ca server enroll attest prepare certificates")
	killedInKubeadm("kubeconfig", layout.AdminKubeconfig, "/etc/kubernetes/scheduler.conf")
	w.put("/fail-kubeadm", "")
	w.fails("kubeadm init: exit status 1", "run the same command again")
	w.remove("/fail-kubeadm")
	if w.read(layout.AdminKubeconfig) == "" {
		t.Fatal("the torn admin.conf was kept")
	}

	w.options.Flags.ExtraSANs = nil
	w.refuses(`made with --apiserver-cert-extra-sans "api.example"`)
	w.options.Flags.ExtraSANs = []string{"api.example"}
	w.put("/kept.conf", w.read(layout.AdminKubeconfig))
	w.put(layout.AdminKubeconfig, string(api.Kubeconfig(kubetest.Admin)))
	api.Kubectl(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "by-hand"}}`, "create -f -")
	w.refuses("is in use: it has the Node by-hand")
	api.Kubectl("", "delete node by-hand")
	w.put(layout.AdminKubeconfig, w.read("/kept.conf"))

	kill("guards", "check server enroll attest prepare kubeadm")
	manifest := w.read(layout.APIServerManifest)
	kill("join", "check server guards")
	kill("enforce", "check server guards join")
	printed := w.succeeds("[done] The cluster runs at", "\n  "+w.server.Must("join-command"))
	if strings.Contains(printed, "kubeadm join") || w.read(layout.ClusterCAKeyFile) != ca || w.read(layout.APIServerManifest) != manifest {
		t.Errorf("it made the CA or the manifest again, or printed kubeadm's line:\n%s", printed)
	}

	w.holds(w.read(layout.PolicyFile), "name: cp1", "controlPlane: true")
	w.holds(w.read(layout.SiteAuthorizersFile), "RBAC", "Node")
	w.holds(api.Kubectl("", "get validatingadmissionpolicies,daemonsets -A -o name"), layout.NoCSRPolicy, "spirelet-enforce", layout.KubeProxyDaemonSet)
	if expiry, err := time.Parse(time.RFC3339, w.read("/token-expiry")); err != nil || time.Now().Before(expiry) {
		t.Errorf("kubeadm's token lasted until %v: %v", expiry, err)
	}
	if secrets := api.Kubectl("", "-n kube-system get secrets -o name"); secrets != "" {
		t.Errorf("the cluster has %s", secrets)
	}
	// Otherwise the join line would restart the new API server.
	client, err := (&maker{root: w.root}).admin()
	w.must(err)
	stored, err := controlplane.ReadStoredFlags(t.Context(), client)
	w.must(err)
	if change, err := controlplane.PlanManifest(w.root, stored); err != nil || len(change.Lines) > 0 || !stored.VerifyKubelets || !stored.Authorize {
		t.Errorf("with %+v, the manifest lacks %q: %v", stored, change.Lines, err)
	}

	before := w.files()
	if printed := w.succeeds("already, and changed nothing", "spirelet join "); steps(printed) != "check done" || w.files() != before {
		t.Errorf("a further run changed something:\n%s", printed)
	}
	// The journal says nothing about a cluster with another CA.
	w.put(layout.ClusterCAFile, string(api.CA.PEM))
	w.refuses("has a control plane already")
}

func TestTheOperatorsOwnCAIsNeverDeleted(t *testing.T) {
	w := newWorld(t)
	own := kubetest.NewCA(t)
	w.put(layout.ClusterCAKeyFile, string(own.KeyPEM()))
	w.fails("failure loading ca certificate")
	w.put(layout.ClusterCAFile, string(own.PEM))
	for range 2 {
		w.killAt = "server"
		w.fails("Using existing ca certificate authority")
	}
	if w.read(layout.ClusterCAKeyFile) != string(own.KeyPEM()) || w.read(layout.ClusterCAFile) != string(own.PEM) {
		t.Error("the CA was replaced")
	}
}

func TestWithAServerElsewhereInitSaysWhatThatServerNeeds(t *testing.T) {
	w := newWorld(t)
	api := w.startAPIServer()
	server := spiretest.Start(t, "--api-server", "https://"+w.options.Flags.ControlPlaneEndpoint, "--ttl", "2h")
	w.options.Flags.NodeName = ""
	w.options.Server = serverconn.Target{Address: server.Address, TrustDomain: server.Domain, Pins: []identity.Digest{{1}}}
	w.refuses("no root matches")
	w.options.Server.Pins = []identity.Digest{server.CAHash}

	enroll := strings.Fields(regexp.MustCompile("run `spirelet-server (enroll .*?)`").FindStringSubmatch(w.fails("copy "+layout.ClusterCAFile, "not-enrolled"))[1])
	enroll[1] = "first"
	server.Must(enroll[:len(enroll)-1]...)
	w.fails("the server has the CA of another cluster")
	w.must(os.WriteFile(server.ClusterCAFile, []byte(w.read(layout.ClusterCAFile)), 0o600))
	pasted := regexp.MustCompile("run `spirelet-server (enroll .*?)`").FindStringSubmatch(w.fails("does not mark first as a control-plane host"))[1]
	if w.root.Has(layout.AdminKubeconfig) {
		t.Error("it went on before the server admitted it")
	}
	server.Must(strings.Fields(pasted)...)

	if printed := w.succeeds("This is first", "enrol it on the server"); steps(printed) != "check images ca attest prepare certificates kubeadm guards join enforce done" {
		t.Error(printed)
	}
	w.holds(w.read(layout.APIServerManifest), "--service-account-max-token-expiration=2h")
	w.holds(w.read("/etc/kubernetes/kubelet.conf"), "system:node:first")
	w.holds(api.Kubectl("", "get validatingadmissionpolicies -o name"), "spirelet-enforce")
	if w.root.Has(layout.ServerStateDir) {
		t.Error("it made a server here")
	}
}
