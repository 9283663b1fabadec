package cluster

import (
	"context"
	"fmt"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
)

const (
	// The API servers add their client CAs to this ConfigMap, and take none out
	// before it expires. Aggregated API servers trust all that it holds.
	authenticationName = "extension-apiserver-authentication"
	clientCAKey        = "client-ca-file"
)

// NodeAnnotations returns, by the name of each Node, its value of an annotation or "".
func (c *Client) NodeAnnotations(ctx context.Context, key string) (map[string]string, error) {
	items, err := c.list(ctx, nodes)
	if err != nil {
		return nil, fmt.Errorf("listing the cluster's Nodes: %w", err)
	}
	values := map[string]string{}
	for _, item := range items {
		values[item.Metadata.Name] = item.Metadata.Annotations[key]
	}
	return values, nil
}

// PodsCA returns the CAs by which pods know the API server.
func (c *Client) PodsCA(ctx context.Context) (certset.Set, error) {
	var published configMap
	if _, err := c.find(ctx, configMaps+"kube-root-ca.crt", &published); err != nil {
		return nil, fmt.Errorf("reading the CA that pods are given: %w", err)
	}
	return certset.Parse([]byte(published.Data["ca.crt"]))
}

// clientCAs returns the cluster's own copy of the client CAs, and its version.
func (c *Client) clientCAs(ctx context.Context) (trusted certset.Set, version string, err error) {
	var published configMap
	if _, err = c.find(ctx, configMaps+authenticationName, &published); err == nil {
		trusted, err = certset.Parse([]byte(published.Data[clientCAKey]))
	}
	if err != nil {
		return nil, "", fmt.Errorf("reading the cluster's client CAs: %w", err)
	}
	return trusted, published.Metadata.ResourceVersion, nil
}

// DropClientCAs takes CAs out of the cluster's own copy of the client CAs. An
// API server that still trusts one puts it back.
func (c *Client) DropClientCAs(ctx context.Context, keys []identity.Digest, report Report) error {
	return untilUnopposed(func() error {
		trusted, version, err := c.clientCAs(ctx)
		if err != nil || !trusted.HasAny(keys...) {
			return err
		}
		data := map[string]string{clientCAKey: string(trusted.Without(keys...).PEM())}
		if err := c.patch(ctx, configMaps+authenticationName, version, map[string]any{"data": data}); err != nil {
			return err
		}
		report("took it out of ConfigMap kube-system/%s", authenticationName)
		return nil
	})
}
