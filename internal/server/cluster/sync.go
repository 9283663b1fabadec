package cluster

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/url"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// SyncName is the name of the sync's Lease and of its ConfigMap, in kube-system.
const SyncName = "spirelet-sync"

// ConnectAsSync is ConnectAs for a client that is used for minutes, and so keeps its connection.
func ConnectAsSync(server string, authorities certset.Set, certificate tls.Certificate) (*Client, error) {
	key, err := x509.MarshalPKCS8PrivateKey(certificate.PrivateKey)
	if err != nil {
		return nil, err
	}
	var chain certset.Set
	for _, der := range certificate.Certificate {
		chain = append(chain, &x509.Certificate{Raw: der})
	}
	return newClient(&rest.Config{
		Host:            server,
		UserAgent:       SyncName,
		TLSClientConfig: rest.TLSClientConfig{CAData: authorities.PEM(), CertData: chain.PEM(), KeyData: pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})},
		// This also keeps client-go from caching a transport for each certificate.
		Proxy: func(*http.Request) (*url.URL, error) { return nil, nil },
	})
}

// findOrCreate makes an empty object by an apply, which RBAC can limit to one name, unlike a create.
func findOrCreate[T any](ctx context.Context, in dynamic.ResourceInterface, kind schema.GroupVersionKind, out *T) error {
	if found, err := find(ctx, in, SyncName, out); found || err != nil {
		return err
	}
	var empty unstructured.Unstructured
	empty.SetGroupVersionKind(kind)
	empty.SetName(SyncName)
	created, err := in.Apply(ctx, SyncName, &empty, metav1.ApplyOptions{FieldManager: fieldManager})
	if err != nil {
		return err
	}
	return decode(created, out)
}

// SyncServer is what one server's sync tells the others. Its JSON is a stored format.
type SyncServer struct {
	Host string    `json:"host"`
	Seen time.Time `json:"seen"`
	// Policy is the hash of its policy in force.
	Policy string `json:"policy"`
	// Guards has the Digest of each Guard of its release.
	Guards []string `json:"guards"`
}

// SyncServers returns what each sync last wrote, by its key. What cannot be read is the zero value.
func (c *Client) SyncServers(ctx context.Context) (map[string]SyncServer, error) {
	var stored configMap
	if err := findOrCreate(ctx, c.system(configMaps), configMaps.GroupVersion().WithKind("ConfigMap"), &stored); err != nil {
		return nil, fmt.Errorf("reading the ConfigMap kube-system/%s: %w", SyncName, err)
	}
	servers := map[string]SyncServer{}
	for key, text := range stored.Data {
		var server SyncServer
		if json.Unmarshal([]byte(text), &server) != nil {
			server = SyncServer{}
		}
		servers[key] = server
	}
	return servers, nil
}

// PutSyncServer writes one server's key, and deletes those in drop.
func (c *Client) PutSyncServer(ctx context.Context, key string, server SyncServer, drop []string) error {
	text, err := json.Marshal(server)
	if err != nil {
		return err
	}
	data := map[string]*string{}
	for _, other := range drop {
		data[other] = nil
	}
	data[key] = new(string(text))
	if err := patchField(ctx, c.system(configMaps), SyncName, "", data, "data"); err != nil {
		return fmt.Errorf("writing the ConfigMap kube-system/%s: %w", SyncName, err)
	}
	return nil
}

// stopSync stops the sync of every server, wherever that runs, by taking its rights away.
func (c *Client) stopSync(ctx context.Context, report Report) error {
	if err := c.deleteAll(ctx, report, syncFile, values{}); err != nil {
		return err
	}
	request := accessRequest{User: identity.SyncUser, Resource: &resourceAccess{
		Verb: "patch", Group: admissionPolicies.Group, Resource: admissionPolicies.Resource, Name: layout.NoCSRPolicy,
	}}
	err := eventually(ctx, func() (string, error) {
		answer, err := c.reviewAccess(ctx, request)
		if err != nil {
			return "", fmt.Errorf("asking whether the sync has lost its rights: %w", err)
		}
		if answer.Allowed {
			return "a binding that is not spirelet's still lets the user " + identity.SyncUser + " write admission policies", nil
		}
		return "", nil
	})
	if err != nil {
		return err
	}
	for _, resource := range []schema.GroupVersionResource{syncLeases, configMaps} {
		if err := c.system(resource).Delete(ctx, SyncName, metav1.DeleteOptions{}); ignoreNotFound(err) != nil {
			return fmt.Errorf("deleting %s kube-system/%s: %w", resource.Resource, SyncName, err)
		}
	}
	return nil
}
