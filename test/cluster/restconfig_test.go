//go:build lab

package cluster

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/renameio/v2"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/client-go/transport/websocket"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

// briefLifetime lets five certificates expire within half a minute.
const briefLifetime = 5 * time.Second

// controllerCluster lets the group controllers, kube-proxy and service accounts do a controller's work.
type controllerCluster struct {
	*kubetest.Cluster
	spire *spiretest.Server
	admin dynamic.Interface
}

func (cc *controllerCluster) base() *rest.Config {
	return &rest.Config{Host: cc.URL, TLSClientConfig: rest.TLSClientConfig{CAFile: cc.ServerCAFile}}
}

func (cc *controllerCluster) as(token string) *rest.Config {
	config := cc.base()
	config.BearerToken, config.QPS = token, -1
	return config
}

func TestControllersHeal(t *testing.T) {
	spire := spiretest.Start(t)
	root, err := host.ReadRoot(spire.Root)
	if err != nil {
		t.Fatal(err)
	}
	cc := &controllerCluster{Cluster: kubetest.Start(t, kubetest.Options{ClientRoots: certset.Set{root}.PEM()}), spire: spire}
	cc.admin = dynamic.NewForConfigOrDie(cc.as(kubetest.Admin))
	cc.Kubectl("", "create role controller --verb=get,list,watch,create,update,patch --resource=configmaps,leases,pods/exec")
	cc.Kubectl("", "create rolebinding controller --role=controller --group=controllers --group=system:serviceaccounts --user=system:kube-proxy")
	example := filepath.Join(t.TempDir(), "controller")
	if output, err := exec.Command("go", "build", "-o", example, "../../examples/controller").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}

	// They mostly wait, so all run at once, whatever -parallel says.
	var tests sync.WaitGroup
	defer tests.Wait()
	for name, test := range map[string]func(*testing.T){
		"through five expiries of certificates from the Workload API": cc.throughFiveExpiries("svid", cc.fromSPIRE),
		"through five expiries of certificates from a file":           cc.throughFiveExpiries("file", cc.fromFile),
		"through five expiries of certificates from a Secret":         cc.throughFiveExpiries("secret", cc.fromSecret),
		"through five expiries of certificates from a function":       cc.throughFiveExpiries("function", cc.fromFunction),
		"through its ServiceAccount being deleted and made again":     cc.throughANewServiceAccount,
		"but a credential that stays bad gives the 401":               cc.withABadCredential,
		"and so do streams":    cc.withStreams,
		"as the example shows": func(t *testing.T) { cc.runExample(t, example) },
	} {
		tests.Go(func() { t.Run(name, test) })
	}
}

func (cc *controllerCluster) throughFiveExpiries(name string, source func(*testing.T) kubeconfig.Source) func(*testing.T) {
	return func(t *testing.T) {
		c := cc.startController(t, name, source(t))
		before := c.expired()
		c.await("five expiries", func() bool { return c.expired() >= before+5 })
		c.verify(4)
	}
}

func (cc *controllerCluster) fromSPIRE(t *testing.T) kubeconfig.Source {
	// SPIRE offers the decoy first, and it is no Kubernetes user.
	decoy, id := spiffeid.RequireFromPath(cc.spire.Domain, "/a-decoy"), spiffeid.RequireFromPath(cc.spire.Domain, "/spirelet/node/n1/kube-proxy")
	source := kubeconfig.FromWorkloadAPI(startWorkloadAPI(t, cc.spire, briefLifetime+2*time.Second, decoy, id), id)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if _, err := source(ctx); err != nil {
		t.Fatal(err)
	}
	return source
}

// reissue stores a brief certificate now, and a new one every second.
func (cc *controllerCluster) reissue(t *testing.T, store func(pem []byte) error) {
	next := func() {
		if err := store(cc.CA.Issue(briefLifetime, "controller", "controllers")); err != nil && t.Context().Err() == nil {
			t.Error(err)
		}
	}
	next()
	var issuer sync.WaitGroup
	t.Cleanup(issuer.Wait)
	issuer.Go(func() {
		for tick := time.Tick(time.Second); t.Context().Err() == nil; <-tick {
			next()
		}
	})
}

func (cc *controllerCluster) rotatingFile(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "client.pem")
	cc.reissue(t, func(pem []byte) error { return renameio.WriteFile(path, pem, 0o600) })
	return path
}

func (cc *controllerCluster) fromFile(t *testing.T) kubeconfig.Source {
	path := cc.rotatingFile(t)
	return kubeconfig.FromCertificateFiles(path, path)
}

func (cc *controllerCluster) fromSecret(t *testing.T) kubeconfig.Source {
	cc.reissue(t, func(pem []byte) error {
		secret := fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "client"}, "type": "kubernetes.io/tls",
			"data": {"tls.crt": %[1]q, "tls.key": %[1]q}}`, base64.StdEncoding.EncodeToString(pem))
		_, err := cc.admin.Resource(schema.GroupVersionResource{Version: "v1", Resource: "secrets"}).Namespace("default").
			Patch(t.Context(), "client", types.ApplyPatchType, secret, metav1.PatchOptions{FieldManager: "issuer"})
		return err
	})
	source := kubeconfig.FromSecret(cc.as(kubetest.User), "default", "client")
	if _, err := source(t.Context()); err == nil || !strings.Contains(err.Error(), `cannot get resource "secrets"`) {
		t.Errorf("a reader without rights got %v", err)
	}
	cc.Kubectl("", "create role reader --verb=get --resource=secrets --resource-name=client")
	cc.Kubectl("", "create rolebinding reader --role=reader --user="+kubetest.User)
	spiretest.Eventually(t, "the reader's rights", func() bool { _, err := source(t.Context()); return err == nil })
	return source
}

func (cc *controllerCluster) fromFunction(*testing.T) kubeconfig.Source {
	return func(context.Context) (kubeconfig.Credential, error) {
		return asCredential(cc.CA.Issue(briefLifetime, "controller", "controllers"))
	}
}

func asCredential(pem []byte) (kubeconfig.Credential, error) {
	pair, err := tls.X509KeyPair(pem, pem)
	return kubeconfig.Credential{Certificate: &pair}, err
}

func (cc *controllerCluster) throughANewServiceAccount(t *testing.T) {
	accounts := cc.admin.Resource(schema.GroupVersionResource{Version: "v1", Resource: "serviceaccounts"}).Namespace("default")
	object := func(apiVersion, kind string) *unstructured.Unstructured {
		return &unstructured.Unstructured{Object: map[string]any{"apiVersion": apiVersion, "kind": kind, "metadata": map[string]any{"name": "account"}}}
	}
	create := func() {
		if _, err := accounts.Create(t.Context(), object("v1", "ServiceAccount"), metav1.CreateOptions{}); err != nil {
			t.Fatal(err)
		}
	}
	create()
	var missed atomic.Int64
	c := cc.startController(t, "account", func(ctx context.Context) (kubeconfig.Credential, error) {
		answer, err := accounts.Create(ctx, object("authentication.k8s.io/v1", "TokenRequest"), metav1.CreateOptions{}, "token")
		if err != nil {
			missed.Add(1)
			return kubeconfig.Credential{}, err
		}
		token, _, err := unstructured.NestedString(answer.Object, "status", "token")
		return kubeconfig.Credential{Token: token}, err
	})
	watches := c.watches.Load()
	cc.Kubectl("", "delete serviceaccount account")
	// The API server remembers a good token for ten seconds.
	c.await("refusals while there is no new token", func() bool { return missed.Load() >= 3 })
	create()
	c.verify(watches)
}

func (cc *controllerCluster) withABadCredential(t *testing.T) {
	untrusted := kubetest.NewCA(t)
	var fetches atomic.Int64
	config, err := kubeconfig.RESTConfig(t.Context(), cc.as(kubetest.Admin), func(context.Context) (kubeconfig.Credential, error) {
		fetches.Add(1)
		return asCredential(untrusted.Issue(time.Hour, "controller", "controllers"))
	}, kubeconfig.Options{OnError: func(error) {}})
	if err != nil {
		t.Fatal(err)
	}
	configMaps := dynamic.NewForConfigOrDie(config).Resource(configMapResource).Namespace("default")
	_, listErr := configMaps.List(t.Context(), metav1.ListOptions{})
	_, watchErr := configMaps.Watch(t.Context(), metav1.ListOptions{})
	if !apierrors.IsUnauthorized(listErr) || !apierrors.IsUnauthorized(watchErr) || fetches.Load() != 3 {
		t.Errorf("after %d fetches: %v; %v", fetches.Load(), listErr, watchErr)
	}
}

// withStreams runs exec in a pod that does not exist, which only a known user is told.
func (cc *controllerCluster) withStreams(t *testing.T) {
	execute := func(transport http.RoundTripper, method string) string {
		request, _ := http.NewRequestWithContext(t.Context(), method, cc.URL+"/api/v1/namespaces/default/pods/absent/exec?command=true&stdout=true", nil)
		response, err := transport.RoundTrip(request)
		if err != nil {
			return err.Error()
		}
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		return string(text)
	}
	cc.Kubectl("", "create serviceaccount streams")
	certificate, _ := asCredential(cc.CA.Issue(time.Hour, "controller", "controllers"))
	for _, good := range []kubeconfig.Credential{certificate, {Token: strings.TrimSpace(cc.Kubectl("", "create token streams"))}} {
		for protocol, try := range map[string]func(*rest.Config) string{
			"SPDY": func(config *rest.Config) string {
				transport, _, _ := spdy.RoundTripperFor(config)
				return execute(transport, http.MethodPost)
			},
			"WebSocket": func(config *rest.Config) string {
				transport, _, _ := websocket.RoundTripperFor(config)
				return execute(transport, http.MethodGet)
			},
		} {
			var fetches atomic.Int64
			config, err := kubeconfig.RESTConfig(t.Context(), cc.base(), func(context.Context) (kubeconfig.Credential, error) {
				if fetches.Add(1) == 1 {
					return kubeconfig.Credential{Token: "stale"}, nil
				}
				return good, nil
			}, kubeconfig.Options{OnError: func(error) {}})
			if err != nil {
				t.Fatal(err)
			}
			if got := try(config); !strings.Contains(got, "Unauthorized") {
				t.Errorf("%s with a stale token: %s", protocol, got)
			}
			spiretest.Eventually(t, fmt.Sprint(protocol, " with a ", good), func() bool { return strings.Contains(try(config), `" not found`) })
		}
	}
}

func (cc *controllerCluster) runExample(t *testing.T, program string) {
	ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
	defer cancel()
	cc.Kubectl("", "create configmap example")
	example := exec.CommandContext(ctx, program, "-server", cc.URL, "-ca", cc.ServerCAFile, "-pem", cc.rotatingFile(t))
	example.Stderr = t.Output()
	stdout, err := example.StdoutPipe()
	if err == nil {
		err = example.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	defer func() { cancel(); _ = example.Wait() }()
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		switch lines.Text() {
		case "added default/example":
			cc.Kubectl("", "delete configmap example")
		case "deleted default/example":
			return
		}
	}
	t.Error("it did not print both changes")
}
