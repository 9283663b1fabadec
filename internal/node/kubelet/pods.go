package kubelet

import (
	"context"
	"fmt"
	"net/url"
	"slices"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
)

// podsPerPage keeps an answer within kubeapi's limit.
const podsPerPage = "25"

// Pod is what a node needs to know of one of its pods.
type Pod struct {
	Metadata struct {
		Name, Namespace string
		Annotations     map[string]string
		OwnerReferences []struct{ Kind, Name string }
	}
	Spec struct {
		InitContainers, Containers []container
		Volumes                    []struct {
			Name      string
			HostPath  struct{ Path string }
			ConfigMap struct{ Name string }
		}
	}
	Status struct {
		Phase      string
		Conditions []podCondition
	}
}

type podCondition struct{ Type, Status string }

type variable struct{ Name, Value string }

type container struct {
	Command, Args []string
	Env           []variable
	VolumeMounts  []struct{ Name, MountPath, SubPath string }
}

// Ready reports whether the pod is Ready.
func (p Pod) Ready() bool { return slices.Contains(p.Status.Conditions, podCondition{"Ready", "True"}) }

// DaemonSet returns the name of the DaemonSet that made the pod, or "".
func (p Pod) DaemonSet() string {
	for _, owner := range p.Metadata.OwnerReferences {
		if owner.Kind == "DaemonSet" {
			return owner.Name
		}
	}
	return ""
}

// Pods returns a node's pods in a namespace, or in all if that is empty.
func Pods(ctx context.Context, api *kubeapi.Client, node, namespace string) (pods []Pod, err error) {
	collection := "/api/v1/pods?"
	if namespace != "" {
		collection = "/api/v1/namespaces/" + namespace + "/pods?"
	}
	query := url.Values{"fieldSelector": {"spec.nodeName=" + node}, "limit": {podsPerPage}}
	for {
		var page struct {
			Metadata struct{ Continue string }
			Items    []Pod
		}
		if err := api.Get(ctx, collection+query.Encode(), &page); err != nil {
			return nil, fmt.Errorf("listing the node's pods: %w", err)
		}
		if pods = append(pods, page.Items...); page.Metadata.Continue == "" {
			return pods, nil
		}
		query.Set("continue", page.Metadata.Continue)
	}
}
