package cluster

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// accessRequest is the spec of a SubjectAccessReview. It has a Resource or a Path.
type accessRequest struct {
	User     string          `json:"user"`
	Groups   []string        `json:"groups,omitempty"`
	Resource *resourceAccess `json:"resourceAttributes,omitempty"`
	Path     *pathAccess     `json:"nonResourceAttributes,omitempty"`
}

type resourceAccess struct {
	Verb     string `json:"verb"`
	Group    string `json:"group"`
	Resource string `json:"resource"`
	Name     string `json:"name"`
}

type pathAccess struct {
	Verb string `json:"verb"`
	Path string `json:"path"`
}

// accessAnswer is the status of a SubjectAccessReview.
type accessAnswer struct {
	Allowed, Denied bool
	EvaluationError string
}

// reviewAccess asks the API server's authorizers about a request.
func (c *Client) reviewAccess(ctx context.Context, request accessRequest) (accessAnswer, error) {
	review, err := encode(schema.GroupVersionKind{Group: "authorization.k8s.io", Version: "v1", Kind: "SubjectAccessReview"}, struct {
		Spec accessRequest `json:"spec"`
	}{request})
	if err == nil {
		review, err = c.resourceOf(review).Create(ctx, review, metav1.CreateOptions{})
	}
	var answered struct{ Status accessAnswer }
	if err == nil {
		err = decode(review, &answered)
	}
	return answered.Status, err
}
