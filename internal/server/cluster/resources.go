package cluster

import (
	"context"
	"encoding/json"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/spirelet/spirelet/internal/server/fleetapi"
)

const (
	machineKind    = "AttestedMachine"
	revocationKind = "MachineRevocation"
)

// Our custom resources.
var (
	AttestedMachines   = Collection[fleetapi.AttestedMachine]{fleetapi.GroupVersion.WithResource("attestedmachines"), readResource[fleetapi.AttestedMachine]}
	MachineRevocations = Collection[fleetapi.MachineRevocation]{fleetapi.GroupVersion.WithResource("machinerevocations"), readResource[fleetapi.MachineRevocation]}
)

func readResource[T any](o *unstructured.Unstructured) (value T) {
	_ = decode(o, &value) // the API server holds it to the schema, and decode skips a field that does not fit
	return value
}

// PutMachine creates an object that has no version, and otherwise writes over that version.
func (c *Client) PutMachine(ctx context.Context, m fleetapi.AttestedMachine) (fleetapi.AttestedMachine, error) {
	in := c.api.Resource(AttestedMachines.resource)
	o, err := encode(fleetapi.GroupVersion.WithKind(machineKind), m)
	if err == nil && m.Metadata.ResourceVersion == "" {
		o, err = in.Create(ctx, o, metav1.CreateOptions{FieldManager: SyncName})
	} else if err == nil {
		o, err = in.Update(ctx, o, metav1.UpdateOptions{FieldManager: SyncName})
	}
	if err != nil {
		return m, fmt.Errorf("writing the %s %s: %w", machineKind, m.Metadata.Name, err)
	}
	return AttestedMachines.read(o), nil
}

// Delete removes the object with this name and UID, if it is still there.
func (k Collection[T]) Delete(ctx context.Context, c *Client, name string, uid types.UID) error {
	return ignoreNotFound(c.api.Resource(k.resource).Delete(ctx, name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &uid}}))
}

// MachineSubject is for Events about a machine.
func MachineSubject(m fleetapi.Meta) Subject {
	return Subject{APIVersion: fleetapi.GroupVersion.String(), Kind: machineKind, Name: m.Name, UID: m.UID}
}

// RevocationSubject is for Events about a revocation.
func RevocationSubject(m fleetapi.Meta) Subject {
	return Subject{APIVersion: fleetapi.GroupVersion.String(), Kind: revocationKind, Name: m.Name, UID: m.UID}
}

// RequestRevocation creates a MachineRevocation in the name of the kubeconfig's user.
func (c *Client) RequestRevocation(ctx context.Context, r fleetapi.MachineRevocation) (fleetapi.MachineRevocation, error) {
	var review unstructured.Unstructured
	review.SetGroupVersionKind(schema.GroupVersionKind{Group: "authentication.k8s.io", Version: "v1", Kind: "SelfSubjectReview"})
	self, err := c.resourceOf(&review).Create(ctx, &review, metav1.CreateOptions{})
	if err != nil {
		return r, fmt.Errorf("asking the cluster for your user name: %w", err)
	}
	r.Spec.RequestedBy, _, _ = unstructured.NestedString(self.Object, "status", "userInfo", "username")
	o, err := encode(fleetapi.GroupVersion.WithKind(revocationKind), r)
	if err == nil {
		o, err = c.api.Resource(MachineRevocations.resource).Create(ctx, o, metav1.CreateOptions{FieldManager: fieldManager})
	}
	if err != nil {
		return r, fmt.Errorf("creating the %s %s: %w", revocationKind, r.Metadata.Name, err)
	}
	return MachineRevocations.read(o), nil
}

// PutRevocationStatus writes over the status of the object with r's UID, whatever else has changed in it.
func (c *Client) PutRevocationStatus(ctx context.Context, r fleetapi.MachineRevocation) error {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value any    `json:"value"`
	}
	patch, err := json.Marshal([]operation{{"test", "/metadata/uid", r.Metadata.UID}, {"add", "/status", r.Status}})
	if err == nil {
		_, err = c.api.Resource(MachineRevocations.resource).Patch(ctx, r.Metadata.Name, types.JSONPatchType, patch, metav1.PatchOptions{FieldManager: SyncName}, "status")
	}
	if err != nil {
		return fmt.Errorf("writing the status of the %s %s: %w", revocationKind, r.Metadata.Name, err)
	}
	return nil
}
