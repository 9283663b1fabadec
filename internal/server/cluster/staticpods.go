package cluster

import (
	"context"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
)

// APIServerPod is the name of the API server's static pod.
const APIServerPod = "kube-apiserver"

const mirrorAnnotation = "kubernetes.io/config.mirror"

// StaticPod is what a mirror pod shows of a manifest.
type StaticPod struct {
	object
	Spec struct {
		Containers, InitContainers []Container
		HostAliases                []struct{}
		Volumes                    []PodVolume
	}
}

// Container is one of a StaticPod.
type Container struct {
	Name, Image                   string
	Command, Args                 []string
	Env                           []struct{ Name, Value string }
	VolumeMounts                  []Mount
	Resources                     struct{ Requests, Limits map[string]string }
	LivenessProbe, ReadinessProbe *Probe
}

// Mount is where a container sees a PodVolume.
type Mount struct {
	Name, MountPath, SubPath, MountPropagation string
	ReadOnly                                   bool
}

// PodVolume has an empty HostPath if it is of another kind.
type PodVolume struct {
	Name     string
	HostPath struct{ Path, Type string }
}

// Probe has no HTTPGet if it is of another kind.
type Probe struct {
	HTTPGet                                                              *struct{}
	InitialDelaySeconds, TimeoutSeconds, PeriodSeconds, FailureThreshold int
}

// StaticPods returns a Node's static pods in kube-system, by the names in their manifests.
// The node itself writes their mirror pods, so ask only about control-plane Nodes.
func (c *Client) StaticPods(ctx context.Context, node string) (map[string]StaticPod, error) {
	var list struct{ Items []StaticPod }
	stored, err := c.system(pods).List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", node).String()})
	if err == nil {
		err = decode(stored, &list)
	}
	if err != nil {
		return nil, fmt.Errorf("listing the static pods of %s: %w", node, err)
	}
	found := map[string]StaticPod{}
	for _, p := range list.Items {
		_, mirror := p.Metadata.Annotations[mirrorAnnotation]
		if name, ok := strings.CutSuffix(p.Metadata.Name, "-"+node); ok && mirror && len(p.Spec.Containers) > 0 {
			found[name] = p
		}
	}
	return found, nil
}

// Main returns the container that kubeadm named after the pod, or else the first.
func (p StaticPod) Main() Container {
	i := slices.IndexFunc(p.Spec.Containers, func(c Container) bool { return c.Name == p.Metadata.Labels["component"] })
	return p.Spec.Containers[max(i, 0)]
}

// Flags are a program's. A flag has a value for each time that it is given.
type Flags map[string][]string

// Last returns the value that counts, unless the flag is a list.
func (f Flags) Last(name string) string {
	if values := f[name]; len(values) > 0 {
		return values[len(values)-1]
	}
	return ""
}

// Flags reads the container's command line. No control-plane program takes other arguments.
func (c Container) Flags() Flags {
	flags, words := Flags{}, slices.Concat(c.Command, c.Args)
	for i, word := range words {
		if !strings.HasPrefix(word, "-") {
			continue
		}
		name, value, joined := strings.Cut(strings.TrimLeft(word, "-"), "=")
		switch {
		case joined:
		case i+1 < len(words) && !strings.HasPrefix(words[i+1], "-"):
			value = words[i+1]
		default:
			value = "true"
		}
		flags[name] = append(flags[name], value)
	}
	return flags
}
