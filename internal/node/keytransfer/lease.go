package keytransfer

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
)

const (
	leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
	// requestLabel lets holders watch only the Leases that ask.
	requestLabel = "spirelet/key-request"
	voucherKey   = "spirelet/key-voucher"
	answerKey    = "spirelet/sealed-keys"
)

// lease is what a transfer reads of a node's Lease.
type lease struct {
	Metadata struct {
		Name        string `json:"name"`
		Annotations struct {
			Voucher string `json:"spirelet/key-voucher"`
			Answer  string `json:"spirelet/sealed-keys"`
		} `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		RenewTime string `json:"renewTime"`
	} `json:"spec"`
}

// leaseMetadata has a transfer's label and annotations. In a merge patch, nil removes one.
type leaseMetadata struct {
	Name        string             `json:"name"`
	Labels      map[string]*string `json:"labels"`
	Annotations map[string]*string `json:"annotations"`
}

type leaseChange struct {
	Metadata leaseMetadata `json:"metadata"`
	Spec     leaseSpec     `json:"spec,omitzero"`
}

type leaseSpec struct {
	Holder  string `json:"holderIdentity"`
	Seconds int    `json:"leaseDurationSeconds"`
}

// post puts a request on the node's Lease, in place of any earlier one.
func post(ctx context.Context, api *kubeapi.Client, node, voucher string) error {
	change := leaseChange{Metadata: leaseMetadata{node, map[string]*string{requestLabel: new("true")}, map[string]*string{voucherKey: &voucher, answerKey: new("")}}}
	err := api.Patch(ctx, leases+"/"+node, change)
	if kubeapi.Code(err) != http.StatusNotFound {
		return err
	}
	change.Spec = leaseSpec{node, 40} // a kubelet sets these only in a Lease that it creates
	body, err := json.Marshal(change)
	if err != nil {
		return err
	}
	return api.Do(ctx, kubeapi.Request{Method: http.MethodPost, Path: leases, Body: body}, nil)
}

// withdraw takes a request and its answer out of the cluster, with the Lease if no kubelet has used that.
func withdraw(ctx context.Context, api *kubeapi.Client, node string) error {
	var current lease
	if err := api.Get(ctx, leases+"/"+node, &current); err != nil {
		return err
	}
	if current.Spec.RenewTime == "" {
		return api.Do(ctx, kubeapi.Request{Method: http.MethodDelete, Path: leases + "/" + node}, nil)
	}
	return api.Patch(ctx, leases+"/"+node, leaseChange{Metadata: leaseMetadata{node, map[string]*string{requestLabel: nil}, map[string]*string{voucherKey: nil, answerKey: nil}}})
}

// answer succeeds only if the Lease still has this voucher and no answer, so of several holders one answers.
func answer(ctx context.Context, api *kubeapi.Client, node, voucher, sealed string) error {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value string `json:"value"`
	}
	at := func(key string) string { return "/metadata/annotations/" + strings.ReplaceAll(key, "/", "~1") }
	body, err := json.Marshal([]operation{{"test", at(voucherKey), voucher}, {"test", at(answerKey), ""}, {"replace", at(answerKey), sealed}})
	if err != nil {
		return err
	}
	return api.Do(ctx, kubeapi.Request{Method: http.MethodPatch, Path: leases + "/" + node, ContentType: "application/json-patch+json", Body: body}, nil)
}
