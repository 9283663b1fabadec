package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/careport"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Readiness sums up a Node's Ready condition.
type Readiness string

// The values of Readiness.
const (
	Ready    Readiness = "Ready"
	NotReady Readiness = "NotReady"
	// Unreachable means that the kubelet has stopped posting the Node's status.
	Unreachable Readiness = "Unreachable"
	// NoNode is for a name that has no Node.
	NoNode Readiness = "None"
)

// NodeTaint keeps the time that Kubernetes gives to a NoExecute taint.
type NodeTaint struct {
	attest.Taint
	TimeAdded string `json:"timeAdded,omitempty"`
}

// NodeView is what the fleet view and the sync need of a Node.
type NodeView struct {
	ResourceVersion string
	Labels          map[string]string
	Taints          []NodeTaint
	Readiness       Readiness

	// The node itself reports the fields below, so none of them may let a machine in.

	// Problem is the message of SpireletReady, while that is false.
	Problem string
	Release string
	Expires time.Time
	Adopted bool
}

// IsControlPlane goes by the label that kubeadm sets.
func (n NodeView) IsControlPlane() bool {
	_, labelled := n.Labels[layout.ControlPlaneLabel]
	return labelled
}

// NodeViews are the cluster's Nodes.
var NodeViews = Collection[NodeView]{nodes, readNodeView}

func readNodeView(o *unstructured.Unstructured) NodeView {
	var node struct {
		Spec struct {
			Taints []struct {
				Key       string `json:"key"`
				Value     string `json:"value"`
				Effect    string `json:"effect"`
				TimeAdded string `json:"timeAdded"`
			} `json:"taints"`
		} `json:"spec"`
		Status struct {
			Conditions []struct {
				Type    string `json:"type"`
				Status  string `json:"status"`
				Message string `json:"message"`
			} `json:"conditions"`
		} `json:"status"`
	}
	// Not decode, which would encode the whole Node first. The API server holds these fields to their types.
	_ = runtime.DefaultUnstructuredConverter.FromUnstructured(o.Object, &node)
	view := NodeView{ResourceVersion: o.GetResourceVersion(), Labels: o.GetLabels(), Readiness: NotReady}
	for _, t := range node.Spec.Taints {
		view.Taints = append(view.Taints, NodeTaint{attest.Taint{Key: t.Key, Value: t.Value, Effect: t.Effect}, t.TimeAdded})
	}
	for _, c := range node.Status.Conditions {
		switch {
		case c.Type == "Ready" && c.Status == "True":
			view.Readiness = Ready
		case c.Type == "Ready" && c.Status == "Unknown":
			view.Readiness = Unreachable
		case c.Type == layout.ReadyCondition && c.Status == "False":
			view.Problem = fmt.Sprintf("%.1000s", cli.Printable(c.Message))
		}
	}
	if report, err := careport.Parse(o.GetAnnotations()[layout.CAReportAnnotation]); err == nil {
		view.Release, view.Adopted = fmt.Sprintf("%.64s", cli.Printable(report.Release)), report.Adopted
		// The node chooses the time, and not every year can be written as JSON.
		if year := report.Expires.UTC().Year(); year > 1970 && year < 9999 {
			view.Expires = report.Expires.UTC().Truncate(time.Second)
		}
	}
	return view
}

// SetNodeLabels sets labels, deletes those that are nil, and returns the Node as it then is.
// It has no precondition, which a kubelet could defeat by writing its Node without pause.
func (c *Client) SetNodeLabels(ctx context.Context, name string, labels map[string]*string) (NodeView, error) {
	var stored *unstructured.Unstructured
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"labels": labels}})
	if err == nil {
		stored, err = c.api.Resource(nodes).Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	if err != nil {
		return NodeView{}, fmt.Errorf("labelling the Node %s: %w", name, err)
	}
	return readNodeView(stored), nil
}

// SetNodeTaints fails with a conflict if the Node has changed since it had that version.
func (c *Client) SetNodeTaints(ctx context.Context, name, version string, taints []NodeTaint) error {
	if err := patchField(ctx, c.api.Resource(nodes), name, version, taints, "spec", "taints"); err != nil {
		return fmt.Errorf("tainting the Node %s: %w", name, err)
	}
	return nil
}
