// Package cluster is what spirelet-server does in Kubernetes, with the
// operator's kubeconfig. None of it needs SPIRE.
package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/retry"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	adminKubeconfig = "/etc/kubernetes/admin.conf"
	fieldManager    = "spirelet"

	requestTimeout = 30 * time.Second
	// patience is how long a change may take to show.
	patience     = 30 * time.Second
	pollInterval = 200 * time.Millisecond

	configMaps = "/api/v1/namespaces/kube-system/configmaps/"
	daemonSets = "/apis/apps/v1/namespaces/kube-system/daemonsets/"
	nodes      = "/api/v1/nodes"
)

// ErrNoKubeconfig means that none of the usual places has a kubeconfig.
var ErrNoKubeconfig = errors.New("found no kubeconfig")

// Client talks to one cluster.
type Client struct {
	// Server is the URL of its API server.
	Server string
	rest   *rest.RESTClient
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
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"}) // so that errors are decoded
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.Timeout, config.QPS, config.WarningHandler = requestTimeout, -1, rest.NoWarnings{}
	client, err := rest.UnversionedRESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	return &Client{config.Host, client}, nil
}

// Get reads the object at a path of the API, which may have a query, into out.
func (c *Client) Get(ctx context.Context, path string, out any) error {
	result := c.rest.Get().RequestURI(path).Do(ctx)
	if err := result.Error(); err != nil {
		return err
	}
	body, _ := result.Raw()
	return json.Unmarshal(body, out)
}

// find is Get for an object that may be absent.
func (c *Client) find(ctx context.Context, path string, out any) (found bool, err error) {
	err = c.Get(ctx, path, out)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

func (c *Client) send(ctx context.Context, method, path, contentType string, body []byte) error {
	return c.rest.Verb(method).RequestURI(path).SetHeader("Content-Type", contentType).Body(body).Do(ctx).Error()
}

// patch merges changes into an object, unless it has changed since it had that version.
func (c *Client) patch(ctx context.Context, path, version string, changes map[string]any) error {
	changes["metadata"] = map[string]string{"resourceVersion": version}
	body, err := json.Marshal(changes)
	if err != nil {
		return err
	}
	return c.send(ctx, http.MethodPatch, path, string(types.MergePatchType), body)
}

// delete reports whether the object existed.
func (c *Client) delete(ctx context.Context, path string) (bool, error) {
	err := c.rest.Delete().RequestURI(path).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

// untilUnopposed repeats a read and its write while others write in between.
func untilUnopposed(edit func() error) error {
	backoff := wait.Backoff{Steps: 30, Duration: 20 * time.Millisecond, Jitter: 5}
	return retry.OnError(backoff, func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }, edit)
}

// eventually calls try until it reports nothing pending, or fails, or patience ends.
func eventually(ctx context.Context, try func() (pending string, err error)) error {
	for deadline := time.Now().Add(patience); ; {
		pending, err := try()
		if err != nil || pending == "" {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("after %v, %s", patience, pending)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollInterval):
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

func (c *Client) list(ctx context.Context, path string) ([]object, error) {
	var list struct {
		Items []object `json:"items"`
	}
	// Only metadata: whole Nodes are large.
	result := c.rest.Get().RequestURI(path).SetHeader("Accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json").Do(ctx)
	if err := result.Error(); err != nil {
		return nil, err
	}
	body, _ := result.Raw()
	err := json.Unmarshal(body, &list)
	return list.Items, err
}

// Nodes returns the names of the cluster's Nodes.
func (c *Client) Nodes(ctx context.Context) ([]string, error) { return c.nodeNames(ctx, nodes) }

// LabelledNodes returns the names of those that run our kube-proxy.
func (c *Client) LabelledNodes(ctx context.Context) ([]string, error) {
	return c.nodeNames(ctx, nodes+"?labelSelector="+url.QueryEscape(layout.KubeProxyLabel+"=true"))
}

func (c *Client) nodeNames(ctx context.Context, path string) ([]string, error) {
	items, err := c.list(ctx, path)
	if err != nil {
		return nil, fmt.Errorf("listing the cluster's Nodes: %w", err)
	}
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = item.Metadata.Name
	}
	return names, nil
}

// Report is told of each change as it is made.
type Report func(format string, args ...any)
