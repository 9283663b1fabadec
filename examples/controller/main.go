// Command controller prints every change to a namespace's ConfigMaps, for as
// long as it runs, on a credential that keeps changing. docs/how-to/controllers.md
// shows how to run it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

var (
	server    = flag.String("server", "", "the API server's URL")
	caFile    = flag.String("ca", "", "the file with the cluster CA")
	namespace = flag.String("namespace", "default", "the namespace to watch")
	pemFile   = flag.String("pem", "", "use the certificate and key in this file")
	tokenFile = flag.String("token-file", "", "use the token in this file")
	spiffeID  = flag.String("spiffe-id", "", "use this SVID from the Workload API at $SPIFFE_ENDPOINT_SOCKET")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	source, err := chooseSource()
	if err != nil {
		return err
	}
	base := &rest.Config{Host: *server, TLSClientConfig: rest.TLSClientConfig{CAFile: *caFile}}
	config, err := kubeconfig.RESTConfig(ctx, base, source, kubeconfig.Options{})
	if err != nil {
		return err
	}
	return printChanges(ctx, config)
}

func chooseSource() (kubeconfig.Source, error) {
	switch {
	case *pemFile != "":
		return kubeconfig.FromCertificateFiles(*pemFile, *pemFile), nil
	case *tokenFile != "":
		return kubeconfig.FromTokenFile(*tokenFile), nil
	case *spiffeID != "":
		id, err := spiffeid.FromString(*spiffeID)
		return kubeconfig.FromWorkloadAPI(os.Getenv("SPIFFE_ENDPOINT_SOCKET"), id), err
	}
	return nil, errors.New("give one of -pem, -token-file and -spiffe-id")
}

// printChanges is plain client-go, and knows nothing of credentials.
func printChanges(ctx context.Context, config *rest.Config) error {
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return err
	}
	configMaps := client.Resource(schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}).Namespace(*namespace)
	show := func(verb string, object any) {
		if name, err := cache.DeletionHandlingObjectToName(object); err == nil {
			fmt.Println(verb, name)
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				return configMaps.List(ctx, options)
			},
			WatchFuncWithContext: configMaps.Watch,
		},
		ObjectType: &unstructured.Unstructured{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(object any) { show("added", object) },
			UpdateFunc: func(_, object any) { show("changed", object) },
			DeleteFunc: func(object any) { show("deleted", object) },
		},
	})
	informer.RunWithContext(ctx)
	return nil
}
