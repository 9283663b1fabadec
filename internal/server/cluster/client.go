// Package cluster is what spirelet-server does in Kubernetes, with the operator's
// kubeconfig or the sync's certificate. None of it needs SPIRE.
package cluster

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
)

const (
	adminKubeconfig = "/etc/kubernetes/admin.conf"
	fieldManager    = "spirelet"

	requestTimeout = 30 * time.Second
	// changeTimeout is how long the API server may take to act on a change.
	changeTimeout = 30 * time.Second
	pollInterval  = 200 * time.Millisecond
	conflictTries = 30
)

var (
	configMaps        = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}
	nodes             = schema.GroupVersionResource{Version: "v1", Resource: "nodes"}
	pods              = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	volumeClaims      = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumeclaims"}
	volumes           = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumes"}
	daemonSets        = schema.GroupVersionResource{Group: "apps", Version: "v1", Resource: "daemonsets"}
	endpointSlices    = schema.GroupVersionResource{Group: "discovery.k8s.io", Version: "v1", Resource: "endpointslices"}
	admissionPolicies = schema.GroupVersionResource{Group: "admissionregistration.k8s.io", Version: "v1", Resource: "validatingadmissionpolicies"}
)

// ErrNoKubeconfig means that none of the usual places has a kubeconfig.
var ErrNoKubeconfig = errors.New("found no kubeconfig")

// Client talks to one cluster.
type Client struct {
	// Server is the URL of its API server.
	Server string
	config *rest.Config
	api    dynamic.Interface
	// metadata is for long lists, because whole Nodes are large.
	metadata metadata.Interface
	// watches is api without its timeout.
	watches dynamic.Interface
}

// Connect reads the kubeconfig at path. If path is empty it reads those in
// KUBECONFIG, or else ~/.kube/config, or else kubeadm's admin.conf.
func Connect(path string) (*Client, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = path, nil
	if _, err := os.Stat(clientcmd.RecommendedHomeFile); err != nil && os.Getenv(clientcmd.RecommendedConfigPathEnvVar) == "" {
		rules.Precedence = []string{layout.RootFromEnv().Path(adminKubeconfig)}
	}
	loaded, err := rules.Load()
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	config, err := clientcmd.NewDefaultClientConfig(*loaded, &clientcmd.ConfigOverrides{}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, hint.Wrap(ErrNoKubeconfig, "pass --kubeconfig FILE, or set KUBECONFIG")
	} else if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	c, err := newClient(config)
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	return c, nil
}

// ConnectAs needs no kubeconfig. Like a node, it uses no proxy.
func ConnectAs(server string, authorities *x509.CertPool, certificate tls.Certificate) (*Client, error) {
	return newClient(&rest.Config{Host: server, Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{
		RootCAs:              authorities,
		MinVersion:           tls.VersionTLS12,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
	}}})
}

func newClient(config *rest.Config) (*Client, error) {
	config.Timeout, config.QPS, config.WarningHandler = requestTimeout, -1, rest.NoWarnings{}
	connection, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	c := &Client{Server: config.Host, config: config}
	if c.api, err = dynamic.NewForConfigAndClient(config, connection); err == nil {
		c.metadata, err = metadata.NewForConfigAndClient(config, connection)
	}
	if err == nil {
		c.watches, err = dynamic.NewForConfigAndClient(config, &http.Client{Transport: connection.Transport})
	}
	return c, err
}

// system returns a resource in the namespace kube-system.
func (c *Client) system(resource schema.GroupVersionResource) dynamic.ResourceInterface {
	return c.api.Resource(resource).Namespace(metav1.NamespaceSystem)
}

// ConfigMapValue returns one value of a ConfigMap in kube-system, which must exist.
func (c *Client) ConfigMapValue(ctx context.Context, name, key string) (string, error) {
	var found configMap
	object, err := c.system(configMaps).Get(ctx, name, metav1.GetOptions{})
	if err == nil {
		err = decode(object, &found)
	}
	if err != nil {
		return "", fmt.Errorf("reading the ConfigMap kube-system/%s: %w", name, err)
	}
	return found.Data[key], nil
}

// find reads an object into out. An absent one is no error, and leaves out as it is.
func find[T any](ctx context.Context, from dynamic.ResourceInterface, name string, out *T) (found bool, err error) {
	object, err := from.Get(ctx, name, metav1.GetOptions{})
	if err == nil {
		err = decode(object, out)
	}
	return err == nil, ignoreNotFound(err)
}

// decode fills in a struct that has just the fields we use. The types of
// k8s.io/api would make the binary much larger.
func decode[T any](object json.Marshaler, out *T) error {
	text, err := object.MarshalJSON()
	if err != nil {
		return err
	}
	return json.Unmarshal(text, out)
}

// encode is the inverse of decode.
func encode[T any](kind schema.GroupVersionKind, value T) (*unstructured.Unstructured, error) {
	o := new(unstructured.Unstructured)
	text, err := json.Marshal(value)
	if err == nil {
		err = json.Unmarshal(text, &o.Object)
	}
	o.SetGroupVersionKind(kind)
	return o, err
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// patchField sets the field at path, or removes it if value is nil. It fails
// with a conflict if the object has changed since it had that resource version, unless
// version is empty. It must be empty for a path under metadata.
func patchField(ctx context.Context, in dynamic.ResourceInterface, name, version string, value any, path ...string) error {
	for _, key := range slices.Backward(path[1:]) {
		value = map[string]any{key: value}
	}
	patch, err := json.Marshal(map[string]any{"metadata": map[string]string{"resourceVersion": version}, path[0]: value})
	if err == nil {
		_, err = in.Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	return err
}

// annotate sets an annotation, or removes it if value is nil.
func annotate(ctx context.Context, in dynamic.ResourceInterface, name, key string, value *string) error {
	return patchField(ctx, in, name, "", value, "metadata", "annotations", key)
}

// retryOnConflict repeats a read and its write if someone else wrote in between.
// It waits 20 to 120 ms at random, so that concurrent commands spread out.
func retryOnConflict(ctx context.Context, edit func() error) error {
	tries := 0
	return retry.Poll(ctx, retry.Backoff{First: 120 * time.Millisecond, Max: 120 * time.Millisecond, Jitter: 5.0 / 6}, func() error {
		err := edit()
		if tries++; tries < conflictTries && (apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)) {
			return err
		}
		return retry.Permanent(err)
	})
}

// eventually calls try until it reports nothing pending, or fails, or changeTimeout has passed.
func eventually(ctx context.Context, try func() (pending string, err error)) error {
	for deadline := time.Now().Add(changeTimeout); ; {
		pending, err := try()
		if err != nil || pending == "" {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %v, %s", changeTimeout, pending)
		}
		if !retry.Sleep(ctx, pollInterval) {
			return context.Cause(ctx)
		}
	}
}

type object struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
}

type configMap struct {
	object
	Data map[string]string `json:"data"`
}

// Report is told of each change as it is made.
type Report func(format string, args ...any)
