package cluster

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"slices"

	"github.com/spirelet/spirelet/internal/certset"
	"github.com/spirelet/spirelet/internal/identity"
)

// APIServers returns the HOST:PORT of each API server that runs.
func (c *Client) APIServers(ctx context.Context) ([]string, error) { return c.apiServers(ctx) }

// NamesClientCA reports whether a server answers, and asks for client certificates under a CA of this name.
func NamesClientCA(ctx context.Context, address string, ca *x509.Certificate) bool {
	names, _ := acceptableCAs(ctx, address)
	return slices.ContainsFunc(names, func(name []byte) bool { return bytes.Equal(name, ca.RawSubject) })
}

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

// DropClientCAs takes CAs out of the cluster's own copy of the client CAs. An
// API server that still trusts one puts it back.
func (c *Client) DropClientCAs(ctx context.Context, keys []identity.Digest, report Report) error {
	return untilUnopposed(func() error {
		var published configMap
		if _, err := c.find(ctx, authenticationPath, &published); err != nil {
			return err
		}
		trusted, err := certset.Parse([]byte(published.Data[clientCAKey]))
		if err != nil {
			return fmt.Errorf("reading the cluster's client CAs: %w", err)
		}
		if !trusted.HasAny(keys...) {
			return nil
		}
		data := map[string]string{clientCAKey: string(trusted.Without(keys...).PEM())}
		if err := c.patch(ctx, authenticationPath, published.Metadata.ResourceVersion, map[string]any{"data": data}); err != nil {
			return err
		}
		report("took it out of ConfigMap kube-system/%s", published.Metadata.Name)
		return nil
	})
}
