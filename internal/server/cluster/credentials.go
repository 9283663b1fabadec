package cluster

import (
	"cmp"
	"context"
	"slices"
	"strings"
)

// Credential is a Secret or a service account that a pod's node could use.
type Credential struct{ Kind, Namespace, Name string }

// SecretKind is the Kind of a Credential that is a Secret.
const SecretKind = "Secret"

func (c Credential) String() string { return c.Kind + " " + c.Namespace + "/" + c.Name }

type reference struct{ Namespace, Name string }

// volumeSource has the fields by which any kind of volume names a Secret that the kubelet may read.
type volumeSource struct {
	SecretName, SecretNamespace                                              string
	SecretRef, NodePublishSecretRef, NodeStageSecretRef, NodeExpandSecretRef reference
	Sources                                                                  []struct{ Secret reference }
}

// volume is a pod's volume, or the spec of a PersistentVolume.
type volume struct {
	Name                  string
	PersistentVolumeClaim struct{ ClaimName string }
	Ephemeral             *struct{}

	Secret, Projected, CSI, AzureFile, CephFS, Cinder, FlexVolume, ISCSI, RBD, ScaleIO, StorageOS volumeSource
}

func (v volume) secrets() (secrets []reference) {
	for _, s := range []volumeSource{v.Secret, v.Projected, v.CSI, v.AzureFile, v.CephFS, v.Cinder, v.FlexVolume, v.ISCSI, v.RBD, v.ScaleIO, v.StorageOS} {
		secrets = append(secrets, reference{s.SecretNamespace, s.SecretName}, s.SecretRef, s.NodePublishSecretRef, s.NodeStageSecretRef, s.NodeExpandSecretRef)
		for _, source := range s.Sources {
			secrets = append(secrets, source.Secret)
		}
	}
	return secrets
}

type container struct {
	EnvFrom []struct{ SecretRef reference }
	Env     []struct {
		ValueFrom struct{ SecretKeyRef reference }
	}
}

// pod has what Kubernetes' node authorizer reads to decide which Secrets and tokens a node gets.
type pod struct {
	object
	Spec struct {
		ServiceAccountName                              string
		ImagePullSecrets                                []reference
		InitContainers, Containers, EphemeralContainers []container
		Volumes                                         []volume
	}
}

// secrets includes empty references, as volume's does.
func (p pod) secrets() []reference {
	secrets := slices.Clone(p.Spec.ImagePullSecrets)
	for _, c := range slices.Concat(p.Spec.InitContainers, p.Spec.Containers, p.Spec.EphemeralContainers) {
		for _, from := range c.EnvFrom {
			secrets = append(secrets, from.SecretRef)
		}
		for _, variable := range c.Env {
			secrets = append(secrets, variable.ValueFrom.SecretKeyRef)
		}
	}
	for _, v := range p.Spec.Volumes {
		secrets = append(secrets, v.secrets()...)
	}
	return secrets
}

func (p pod) claims() (names []string) {
	for _, v := range p.Spec.Volumes {
		if v.Ephemeral != nil {
			names = append(names, p.Metadata.Name+"-"+v.Name)
		} else if name := v.PersistentVolumeClaim.ClaimName; name != "" {
			names = append(names, name)
		}
	}
	return names
}

// credentialsOf only warns of a volume that it cannot read: the pods must go in any case.
func (c *Client) credentialsOf(ctx context.Context, pods []pod, warn Report) (all []Credential) {
	for _, p := range pods {
		namespace, secrets := p.Metadata.Namespace, p.secrets()
		for _, claim := range p.claims() {
			more, err := c.secretsOfClaim(ctx, namespace, claim)
			if err != nil {
				warn("the list lacks any Secret of the volume of PersistentVolumeClaim %s/%s: %v", namespace, claim, err)
			}
			secrets = append(secrets, more...)
		}
		for _, secret := range secrets {
			all = append(all, Credential{SecretKind, cmp.Or(secret.Namespace, namespace), secret.Name})
		}
		all = append(all, Credential{"service account", namespace, p.Spec.ServiceAccountName})
	}
	all = slices.DeleteFunc(all, func(c Credential) bool { return c.Name == "" })
	slices.SortFunc(all, func(a, b Credential) int { return strings.Compare(a.String(), b.String()) })
	return all
}

func (c *Client) secretsOfClaim(ctx context.Context, namespace, name string) ([]reference, error) {
	var claim struct{ Spec struct{ VolumeName string } }
	if _, err := find(ctx, c.api.Resource(volumeClaims).Namespace(namespace), name, &claim); claim.Spec.VolumeName == "" {
		return nil, err
	}
	var bound struct{ Spec volume }
	_, err := find(ctx, c.api.Resource(volumes), claim.Spec.VolumeName, &bound)
	return bound.Spec.secrets(), err
}
