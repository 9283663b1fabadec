package health

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// RemoveConditionPatch is the strategic merge patch of a Node's status that takes our condition off.
const RemoveConditionPatch = `{"status":{"conditions":[{"type":"` + layout.ReadyCondition + `","$patch":"delete"}]}}`

// ErrNoNode means that the API server knows no Node of this name.
var ErrNoNode = errors.New("there is no such Node")

// Cluster is the API server, as this node sees it. An error is kubeapi.ErrRefused if the certificate is refused.
type Cluster interface {
	Node(context.Context) (Node, error)
	// HasKubeProxy reports whether a pod of our kube-proxy should run on the node.
	HasKubeProxy(context.Context) (bool, error)
	// SetCondition also records an Event, if event is set.
	SetCondition(ctx context.Context, condition Condition, event bool) error
}

// Node is what the checks need of a Node.
type Node struct {
	// Address is the one that kubeadm's API server dials.
	Address netip.Addr
	// Silent is set if the control plane has stopped hearing from the kubelet.
	Silent bool
	// Condition is the SpireletReady condition, or zero.
	Condition Condition
}

// Condition is a condition of a Node.
type Condition struct {
	Type       string    `json:"type"`
	Status     string    `json:"status"`
	Reason     string    `json:"reason"`
	Message    string    `json:"message"`
	Heartbeat  time.Time `json:"lastHeartbeatTime"`
	Transition time.Time `json:"lastTransitionTime"`
}

// API is the Cluster behind an API server.
type API struct {
	// Connect returns a client with the kubelet's certificate, and the node's name.
	Connect func() (*kubeapi.Client, string, error)
}

func (a API) get(ctx context.Context, path func(node string) string, out any) error {
	api, node, err := a.Connect()
	if err != nil {
		return err
	}
	defer api.Close()
	err = api.Get(ctx, path(node), out)
	if code := kubeapi.Code(err); code == http.StatusUnauthorized || code == http.StatusForbidden {
		if refusal := api.Confirm(ctx, identity.NodeUserPrefix+node); errors.Is(refusal, kubeapi.ErrRefused) {
			return refusal
		}
	}
	return err
}

// Node implements Cluster.
func (a API) Node(ctx context.Context) (node Node, err error) {
	var object struct {
		Status struct {
			Conditions []Condition
			Addresses  []struct{ Type, Address string }
		}
	}
	// With resourceVersion=0 the API server answers from its cache, and not from etcd.
	err = a.get(ctx, func(node string) string { return "/api/v1/nodes/" + node + "?resourceVersion=0" }, &object)
	if kubeapi.Code(err) == http.StatusNotFound {
		return Node{}, ErrNoNode
	}
	for _, address := range object.Status.Addresses {
		if address.Type == "InternalIP" && !node.Address.IsValid() {
			node.Address, _ = netip.ParseAddr(address.Address)
		}
	}
	for _, condition := range object.Status.Conditions {
		switch condition.Type {
		case "Ready":
			node.Silent = condition.Status == "Unknown"
		case layout.ReadyCondition:
			node.Condition = condition
		}
	}
	return node, err
}

// HasKubeProxy implements Cluster.
func (a API) HasKubeProxy(ctx context.Context) (bool, error) {
	type owner struct{ Name string }
	type pod struct {
		Metadata struct {
			DeletionTimestamp time.Time
			OwnerReferences   []owner
		}
	}
	var pods struct{ Items []pod }
	err := a.get(ctx, func(node string) string {
		query := url.Values{"fieldSelector": {"spec.nodeName=" + node}, "labelSelector": {"k8s-app in (kube-proxy," + layout.KubeProxyDaemonSet + ")"}, "resourceVersion": {"0"}}
		return "/api/v1/namespaces/kube-system/pods?" + query.Encode()
	}, &pods)
	return slices.ContainsFunc(pods.Items, func(p pod) bool {
		return p.Metadata.DeletionTimestamp.IsZero() && slices.Contains(p.Metadata.OwnerReferences, owner{layout.KubeProxyDaemonSet})
	}), err
}

// SetCondition implements Cluster.
func (a API) SetCondition(ctx context.Context, condition Condition, event bool) error {
	api, node, err := a.Connect()
	if err != nil {
		return err
	}
	defer api.Close()
	var patch struct {
		Status struct {
			Conditions []Condition `json:"conditions"`
		} `json:"status"`
	}
	patch.Status.Conditions = []Condition{condition}
	body, err := json.Marshal(patch)
	if err == nil {
		err = api.Do(ctx, kubeapi.Request{Method: http.MethodPatch, Path: "/api/v1/nodes/" + node + "/status", ContentType: kubeapi.StrategicPatch, Body: body}, nil)
	}
	if err != nil || !event {
		return err
	}
	// As everywhere in Kubernetes, an Event that is lost is not sent again.
	if body, err := json.Marshal(newEvent(node, condition)); err == nil {
		_ = api.Do(ctx, kubeapi.Request{Method: http.MethodPost, Path: "/api/v1/namespaces/default/events", Body: body}, nil)
	}
	return nil
}

type event struct {
	Metadata struct {
		GenerateName string `json:"generateName"`
	} `json:"metadata"`
	Object struct {
		APIVersion string `json:"apiVersion"`
		Kind       string `json:"kind"`
		Name       string `json:"name"`
		UID        string `json:"uid"`
	} `json:"involvedObject"`
	Source struct {
		Component string `json:"component"`
		Host      string `json:"host"`
	} `json:"source"`
	Type    string    `json:"type"`
	Reason  string    `json:"reason"`
	Message string    `json:"message"`
	First   time.Time `json:"firstTimestamp"`
	Last    time.Time `json:"lastTimestamp"`
	Count   int       `json:"count"`
}

func newEvent(node string, condition Condition) event {
	e := event{Type: "Normal", Reason: layout.ReadyCondition, Message: condition.Message, First: condition.Heartbeat, Last: condition.Heartbeat, Count: 1}
	if condition.Status != "True" {
		e.Type, e.Reason = "Warning", "SpireletNotReady"
	}
	e.Metadata.GenerateName = "spirelet-"
	// `kubectl events --for` selects by the API version, and `kubectl describe node` accepts the name as the UID.
	e.Object.APIVersion, e.Object.Kind, e.Object.Name, e.Object.UID = "v1", "Node", node, node
	e.Source.Component, e.Source.Host = "spirelet", node
	return e
}
