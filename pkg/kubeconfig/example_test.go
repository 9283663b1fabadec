package kubeconfig_test

import (
	"context"
	"log"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

func ExampleRESTConfig() {
	ctx := context.Background()
	base := &rest.Config{Host: "https://cp:6443", TLSClientConfig: rest.TLSClientConfig{CAFile: "/etc/kubernetes/pki/ca.crt"}}
	id := spiffeid.RequireFromString("spiffe://prod.example/spirelet/node/cp1/backup")

	config, err := kubeconfig.RESTConfig(ctx, base, kubeconfig.FromWorkloadAPI("unix:///run/spirelet/workload/agent.sock", id), kubeconfig.Options{})
	if err != nil {
		log.Fatal(err)
	}
	client, err := dynamic.NewForConfig(config) // or a clientset, informers, leader election, controller-runtime
	if err != nil {
		log.Fatal(err)
	}
	if _, err := client.Resource(schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}).List(ctx, metav1.ListOptions{}); err != nil {
		log.Fatal(err)
	}
}

func ExampleSource() {
	var requestToken func(context.Context) (string, error) // your own

	source := func(ctx context.Context) (kubeconfig.Credential, error) {
		token, err := requestToken(ctx) // such as a TokenRequest for a ServiceAccount
		return kubeconfig.Credential{Token: token}, err
	}
	if _, err := kubeconfig.RESTConfig(context.Background(), &rest.Config{Host: "https://cp:6443"}, source, kubeconfig.Options{}); err != nil {
		log.Fatal(err)
	}
}
