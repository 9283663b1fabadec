package attestor

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/server/policy"
)

const (
	maxNodeSize = 4 << 20
	// answerTimeout is for the connection, and again for the handshake. Together they are within decideTimeout.
	answerTimeout = 10 * time.Second
)

// clusterDialer notes whether the other end has sent anything. A load balancer
// with no API server behind it may accept a connection, but sends nothing.
type clusterDialer struct{ answered atomic.Bool }

func (d *clusterDialer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: answerTimeout}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return clusterConn{conn, d}, nil
}

type clusterConn struct {
	net.Conn
	dialer *clusterDialer
}

func (c clusterConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	if n > 0 {
		c.dialer.answered.Store(true)
	}
	return n, err
}

// nodeFor returns the Node of that name. If there is none, it looks for a Node of
// this instance under its other names: kubeadm on AWS names a Node after the hostname.
func (a *attestor) nodeFor(ctx context.Context, p *policy.Policy, name string, described *cloud.Description) (*admit.ClusterNode, error) {
	dialer := new(clusterDialer)
	node, err := a.clusterNode(ctx, p, dialer, name)
	if err != nil || node.Exists || described == nil {
		return node, err
	}
	hostname, _, _ := strings.Cut(described.PrivateDNSName, ".")
	for _, alias := range []string{described.Name, described.PrivateDNSName, hostname} {
		if alias == name || identity.CheckName(alias) != nil {
			continue
		}
		if other, err := a.clusterNode(ctx, p, dialer, alias); err != nil || other.Is(described.Instance) {
			return other, err
		}
	}
	return node, nil
}

// clusterNode reads a Node with a certificate of that node's name, since a node
// may read its own Node. So the server needs no kubeconfig and no other right.
func (a *attestor) clusterNode(ctx context.Context, p *policy.Policy, dialer *clusterDialer, name string) (*admit.ClusterNode, error) {
	authorities, err := host.ClusterCA(a.root, p.Cluster.CAFile)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errClusterCA, err)
	}
	certificate, err := a.registry.Mint(ctx, identity.Node{Name: name, Role: identity.KubeletClient})
	if err != nil {
		return nil, err
	}
	node, err := getNode(ctx, dialer, p.Cluster.APIServer+"/api/v1/nodes/"+name, &tls.Config{
		RootCAs:              authorities.Pool(),
		MinVersion:           tls.VersionTLS12,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
	})
	switch {
	case err == nil:
		return node, nil
	case dialer.answered.Load():
		return nil, fmt.Errorf("%w: %w", errCluster, err)
	}
	return nil, fmt.Errorf("%w: %w", errNoCluster, err)
}

func getNode(ctx context.Context, dialer *clusterDialer, url string, config *tls.Config) (*admit.ClusterNode, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{DialContext: dialer.dial, TLSClientConfig: config, TLSHandshakeTimeout: answerTimeout, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var object struct {
		Kind     string `json:"kind"`
		Metadata struct {
			Labels map[string]string `json:"labels"`
		} `json:"metadata"`
		Spec struct {
			ProviderID string `json:"providerID"`
		} `json:"spec"`
		// Status is an object in a Node, but a string in an error.
		Status json.RawMessage `json:"status"`
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxNodeSize)).Decode(&object)
	switch {
	case response.StatusCode == http.StatusNotFound && object.Kind == "Status":
		return &admit.ClusterNode{}, nil
	case response.StatusCode != http.StatusOK:
		return nil, fmt.Errorf("GET %s: %s", url, response.Status)
	case err != nil:
		return nil, fmt.Errorf("GET %s: %w", url, err)
	}
	node := &admit.ClusterNode{Exists: true, ProviderID: object.Spec.ProviderID}
	_, node.ControlPlane = object.Metadata.Labels[layout.ControlPlaneLabel]
	var status struct {
		Addresses []struct {
			Address string `json:"address"`
		} `json:"addresses"`
		Conditions []struct {
			Type      string    `json:"type"`
			Status    string    `json:"status"`
			Heartbeat time.Time `json:"lastHeartbeatTime"`
		} `json:"conditions"`
	}
	_ = json.Unmarshal(object.Status, &status) // a Node without addresses matches no instance
	for _, c := range status.Conditions {
		if c.Type == "Ready" {
			node.Ready, node.Heartbeat = c.Status == "True", c.Heartbeat
		}
	}
	for _, a := range status.Addresses {
		if ip, err := netip.ParseAddr(a.Address); err == nil {
			node.Addresses = append(node.Addresses, ip)
		}
	}
	return node, nil
}
