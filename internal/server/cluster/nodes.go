package cluster

import (
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// LabelledNodes returns the names of the Nodes that run spirelet's kube-proxy.
func (c *Client) LabelledNodes(ctx context.Context) ([]string, error) {
	return c.nodeNames(ctx, layout.KubeProxyLabel+"=true")
}

func (c *Client) nodeNames(ctx context.Context, labelSelector string) (names []string, err error) {
	items, err := c.nodeMetadata(ctx, labelSelector)
	for _, item := range items {
		names = append(names, item.Name)
	}
	return names, err
}

// NodeAnnotations returns, by the name of each Node, its value of an annotation or "".
func (c *Client) NodeAnnotations(ctx context.Context, key string) (map[string]string, error) {
	items, err := c.nodeMetadata(ctx, "")
	values := map[string]string{}
	for _, item := range items {
		values[item.Name] = item.Annotations[key]
	}
	return values, err
}

func (c *Client) nodeMetadata(ctx context.Context, labelSelector string) ([]metav1.PartialObjectMetadata, error) {
	list, err := c.metadata.Resource(nodes).List(ctx, metav1.ListOptions{LabelSelector: labelSelector})
	if err != nil {
		return nil, fmt.Errorf("listing the cluster's Nodes: %w", err)
	}
	return list.Items, nil
}

// Node is the part of a Node that says where its kubelet is, and whether it runs.
type Node struct {
	Metadata struct {
		Name   string
		Labels map[string]string
	}
	Status struct {
		Addresses       []struct{ Type, Address string }
		Conditions      []struct{ Type, Status string }
		DaemonEndpoints struct{ KubeletEndpoint struct{ Port int } }
	}
}

// Ready reports whether the Node's Ready condition is true.
func (n Node) Ready() bool {
	return slices.Contains(n.Status.Conditions, struct{ Type, Status string }{"Ready", "True"})
}

// Silent reports whether the kubelet has stopped posting the Node's status.
func (n Node) Silent() bool {
	return slices.Contains(n.Status.Conditions, struct{ Type, Status string }{"Ready", "Unknown"})
}

// IsControlPlane goes by the label that kubeadm sets.
func (n Node) IsControlPlane() bool {
	_, labelled := n.Metadata.Labels[layout.ControlPlaneLabel]
	return labelled
}

// NodeStatuses returns every Node. It reads them in pages, because whole Nodes are large.
func (c *Client) NodeStatuses(ctx context.Context) (all []Node, err error) {
	for options := (metav1.ListOptions{Limit: 100}); ; {
		var page struct{ Items []Node }
		list, err := c.api.Resource(nodes).List(ctx, options)
		if err == nil {
			err = decode(list, &page)
		}
		if err != nil {
			return nil, fmt.Errorf("listing the cluster's Nodes: %w", err)
		}
		all = append(all, page.Items...)
		if options.Continue = list.GetContinue(); options.Continue == "" {
			return all, nil
		}
	}
}
