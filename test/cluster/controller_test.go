//go:build lab

package cluster

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

// The timing of Kubernetes' own controllers, but for more frequent renewals.
const (
	leaseDuration = 15 * time.Second
	renewDeadline = 10 * time.Second
	retryPeriod   = 500 * time.Millisecond
)

var (
	configMapResource = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}
	leaseResource     = schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"}
)

// controller leads under its name, and follows a counter that an administrator keeps raising.
type controller struct {
	*controllerCluster
	t    *testing.T
	name string

	written, seen, lists, watches atomic.Int64
	refusals                      atomic.Int64

	mu sync.Mutex
	// expiries are those of the certificates that the source has given.
	expiries map[time.Time]bool
}

func (cc *controllerCluster) startController(t *testing.T, name string, source kubeconfig.Source) *controller {
	c := &controller{controllerCluster: cc, t: t, name: name, expiries: map[time.Time]bool{}}
	ctx := t.Context()
	config, err := kubeconfig.RESTConfig(ctx, cc.base(), c.recording(source), kubeconfig.Options{OnError: func(err error) {
		c.refusals.Add(1)
		t.Log(err)
	}})
	if err != nil {
		t.Fatal(err)
	}
	cc.Kubectl("", "create configmap "+name+" --from-literal=count=0")

	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	leading := make(chan struct{})
	running.Go(func() {
		err := lead(ctx, config, name, func() { close(leading) })
		if ctx.Err() == nil {
			t.Errorf("the lease is lost: %v", err)
		}
	})
	informer := c.informer(config)
	running.Go(func() {
		select {
		case <-leading:
			informer.RunWithContext(ctx)
		case <-ctx.Done():
		}
	})
	c.await("the informer to start", informer.HasSynced)
	c.lists.Store(0)
	running.Go(func() { c.count(ctx) })
	c.await("the first event", func() bool { return c.seen.Load() > 0 })
	return c
}

func (c *controller) recording(source kubeconfig.Source) kubeconfig.Source {
	return func(ctx context.Context) (kubeconfig.Credential, error) {
		credential, err := source(ctx)
		if err == nil && credential.Certificate != nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.expiries[credential.Certificate.Leaf.NotAfter] = true
		}
		return credential, err
	}
}

func (c *controller) expired() (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for expiry := range c.expiries {
		if time.Since(expiry) > time.Second {
			n++
		}
	}
	return n
}

func (c *controller) informer(config *rest.Config) cache.Controller {
	configMaps := dynamic.NewForConfigOrDie(config).Resource(configMapResource).Namespace("default")
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				c.lists.Add(1)
				options.FieldSelector = "metadata.name=" + c.name
				return configMaps.List(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				if options.SendInitialEvents != nil {
					c.lists.Add(1)
				}
				options.FieldSelector = "metadata.name=" + c.name
				defer c.watches.Add(1)
				return configMaps.Watch(ctx, options)
			},
		},
		ObjectType: &unstructured.Unstructured{},
		Handler: cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, object any) {
			text, _, _ := unstructured.NestedString(object.(*unstructured.Unstructured).Object, "data", "count")
			count, _ := strconv.ParseInt(text, 10, 64)
			if last := c.seen.Swap(count); count != last+1 {
				c.t.Errorf("event %d came after event %d", count, last)
			}
		}},
	})
	return informer
}

func (c *controller) count(ctx context.Context) {
	for tick := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-tick {
		patch := fmt.Appendf(nil, `{"data": {"count": "%d"}}`, c.written.Add(1))
		if _, err := c.admin.Resource(configMapResource).Namespace("default").Patch(ctx, c.name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil && ctx.Err() == nil {
			c.t.Error(err)
		}
	}
}

func (c *controller) await(what string, done func() bool) {
	c.t.Helper()
	spiretest.Eventually(c.t, what, func() bool { return c.t.Failed() || done() })
}

// verify waits for a watch to be resumed, for an event on it, and for a renewal of the lease.
func (c *controller) verify(watchesBefore int64) {
	c.t.Helper()
	c.await("a new watch", func() bool { return c.watches.Load() > watchesBefore })
	written, now := c.written.Load(), time.Now()
	c.await("new events", func() bool { return c.seen.Load() > written })
	c.await("the lease to be renewed", func() bool {
		lease, err := c.admin.Resource(leaseResource).Namespace("default").Get(c.t.Context(), c.name, metav1.GetOptions{})
		if err != nil {
			c.t.Fatal(err)
		}
		text, _, _ := unstructured.NestedString(lease.Object, "spec", "renewTime")
		renewed, _ := time.Parse(time.RFC3339, text)
		return renewed.After(now)
	})
	if lists := c.lists.Load(); lists > 0 {
		c.t.Errorf("the informer listed again %d times, where it should resume", lists)
	}
	c.t.Logf("%d events in order over %d watches; %d certificates expired; %d errors reported", c.seen.Load(), c.watches.Load(), c.expired(), c.refusals.Load())
}
