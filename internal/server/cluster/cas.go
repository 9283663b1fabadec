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

// PodsCA returns the CAs with which pods verify the API server.
func (c *Client) PodsCA(ctx context.Context) (certset.Set, error) {
	var published configMap
	if _, err := find(ctx, c.system(configMaps), "kube-root-ca.crt", &published); err != nil {
		return nil, fmt.Errorf("reading the CA that pods are given: %w", err)
	}
	return certset.Parse([]byte(published.Data["ca.crt"]))
}

// clientCAs returns the cluster's own copy of the client CAs, and its version.
func (c *Client) clientCAs(ctx context.Context) (trusted certset.Set, version string, err error) {
	var published configMap
	if _, err = find(ctx, c.system(configMaps), authenticationName, &published); err == nil {
		trusted, err = certset.Parse([]byte(published.Data[clientCAKey]))
	}
	if err != nil {
		return nil, "", fmt.Errorf("reading the cluster's client CAs: %w", err)
	}
	return trusted, published.Metadata.ResourceVersion, nil
}

// DropClientCAs takes CAs out of the cluster's own copy of the client CAs. An
// API server that still trusts one puts it back. what names them in the report.
func (c *Client) DropClientCAs(ctx context.Context, what string, keys []identity.Digest, report Report) error {
	return retryOnConflict(ctx, func() error {
		trusted, version, err := c.clientCAs(ctx)
		if err != nil || !trusted.HasAny(keys...) {
			return err
		}
		kept := string(trusted.Without(keys...).PEM())
		if err := patchField(ctx, c.system(configMaps), authenticationName, version, kept, "data", clientCAKey); err != nil {
			return err
		}
		report("removed %s from ConfigMap kube-system/%s", what, authenticationName)
		return nil
	})
}
