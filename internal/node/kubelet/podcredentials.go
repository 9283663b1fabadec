package kubelet

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	// UnusedAnnotation, set to "true" on a pod, says that it does not authenticate with the kubelet's files.
	UnusedAnnotation = "spirelet/kubelet-credentials-unused"
	// kubeadmClientFile is deleted by an adoption.
	kubeadmClientFile = layout.KubeletCertDir + "/kubelet-client-current.pem"
)

// PodsOnCredentials returns a fault for each of a node's pods that authenticates with the kubelet's files, and would
// fail with spirelet's. Our kubelet.conf names other paths on the host, and our certificate may not send a CSR. Many
// pods mount a folder above those files, so such a mount alone is no fault.
func PodsOnCredentials(ctx context.Context, api *kubeapi.Client, node string) (faults []error, err error) {
	pods, err := Pods(ctx, api, node, "")
	for _, pod := range pods {
		if pod.Status.Phase == "Succeeded" || pod.Status.Phase == "Failed" || pod.Metadata.Annotations[UnusedAnnotation] == "true" {
			continue
		}
		for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			fault, err := pod.judge(ctx, api, c)
			if err != nil {
				return nil, err
			}
			if fault != nil {
				faults = append(faults, fault)
				break
			}
		}
	}
	return faults, err
}

func (p Pod) judge(ctx context.Context, api *kubeapi.Client, c container) (fault, err error) {
	name := p.Metadata.Namespace + "/" + p.Metadata.Name
	sendsCSR := fmt.Errorf("the pod %s asks for a certificate with %s, which a spirelet node may not do", name, layout.KubeletKubeconfig)
	conf, mounted := p.paths(c, layout.KubeletKubeconfig)
	const ovnSetting = "OVN_ENABLE_OVNKUBE_IDENTITY"
	if slices.Contains(conf, "/host-kubernetes/kubelet.conf") && slices.Contains(c.Env, variable{ovnSetting, "true"}) {
		return hint.Wrap(sendsCSR, "set OVN-Kubernetes' Helm value global.enableOvnKubeIdentity=false, which sets %s", ovnSetting), nil
	}
	if len(conf) > 0 {
		bootstrap, err := p.multusBootstrap(ctx, api, c)
		if err != nil {
			return nil, err
		}
		if slices.Contains(conf, bootstrap) {
			return hint.Wrap(sendsCSR, "set perNodeCertificate.enabled to false in Multus' daemon-config.json"), nil
		}
	}
	const otherwise = "If it only inspects the file, give it the annotation " + UnusedAnnotation + "=true"
	if mounted || c.names(conf) {
		if c.names([]string{bootstrapFlag}) {
			return hint.Wrap(sendsCSR, "take off its --%s, so that it uses its service account", bootstrapFlag), nil
		}
		if state, _ := p.paths(c, layout.StateDir); !slices.Contains(state, layout.StateDir) {
			return hint.Wrap(fmt.Errorf("the pod %s uses %s, and does not mount the files that spirelet's names", name, layout.KubeletKubeconfig),
				"have it use a service account, or see docs/reference/works-with.md. "+otherwise), nil
		}
	}
	if cert, mounted := p.paths(c, kubeadmClientFile); mounted || c.names(cert) {
		return hint.Wrap(fmt.Errorf("the pod %s uses %s, which a spirelet node does not have", name, kubeadmClientFile), "have it use a service account. "+otherwise), nil
	}
	return nil, nil
}

// paths returns where a container sees a file of the host, and whether it mounts just that file.
func (p Pod) paths(c container, file string) (paths []string, alone bool) {
	for _, volume := range p.Spec.Volumes {
		for _, mount := range c.VolumeMounts {
			if mount.Name != volume.Name || volume.HostPath.Path == "" {
				continue
			}
			source := path.Join(volume.HostPath.Path, mount.SubPath)
			if rest, below := strings.CutPrefix(file+"/", strings.TrimSuffix(source, "/")+"/"); below {
				paths, alone = append(paths, path.Join(mount.MountPath, rest)), alone || source == file
			}
		}
	}
	return paths, alone
}

// names reports whether the container's command or environment holds one of the texts.
func (c container) names(texts []string) bool {
	words := slices.Concat(c.Command, c.Args)
	for _, v := range c.Env {
		words = append(words, v.Value)
	}
	all := strings.Join(words, "\n")
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(all, text) })
}

// multusBootstrap returns the kubeconfig with which Multus asks for per-node certificates, or "".
func (p Pod) multusBootstrap(ctx context.Context, api *kubeapi.Client, c container) (file string, err error) {
	for _, volume := range p.Spec.Volumes {
		mounted := slices.ContainsFunc(c.VolumeMounts, func(m struct{ Name, MountPath, SubPath string }) bool { return m.Name == volume.Name })
		if !mounted || volume.ConfigMap.Name == "" {
			continue
		}
		var configMap struct{ Data map[string]string }
		// An optional ConfigMap may be missing, and a node may read one only a moment after its pod is made.
		if err := api.Get(ctx, "/api/v1/namespaces/"+p.Metadata.Namespace+"/configmaps/"+volume.ConfigMap.Name, &configMap); err != nil && kubeapi.Code(err)/100 != 4 {
			return "", fmt.Errorf("reading the ConfigMap %s/%s: %w", p.Metadata.Namespace, volume.ConfigMap.Name, err)
		}
		for _, text := range configMap.Data {
			var config struct {
				PerNodeCertificate struct {
					Enabled             bool
					BootstrapKubeconfig string
				}
			}
			if json.Unmarshal([]byte(text), &config) == nil && config.PerNodeCertificate.Enabled {
				file = cmp.Or(file, config.PerNodeCertificate.BootstrapKubeconfig)
			}
		}
	}
	return file, nil
}
