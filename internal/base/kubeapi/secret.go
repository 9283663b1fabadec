package kubeapi

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
)

// Secret is a Kubernetes Secret. Fields that this type lacks are written back as they were read.
type Secret struct {
	Type        string
	Immutable   bool
	Data        map[string][]byte
	Annotations map[string]string

	namespace, name string
	// object and metadata are nil until the Secret exists.
	object, metadata map[string]json.RawMessage
}

// Exists reports whether the API server had the Secret.
func (s *Secret) Exists() bool { return s.object != nil }

func secretsPath(namespace string) string { return "/api/v1/namespaces/" + namespace + "/secrets" }

// GetSecret reads a Secret. If there is none it returns an empty one, which PutSecret creates.
func (c *Client) GetSecret(ctx context.Context, namespace, name string) (*Secret, error) {
	s := &Secret{namespace: namespace, name: name, Data: map[string][]byte{}, Annotations: map[string]string{}}
	if err := c.Get(ctx, secretsPath(namespace)+"/"+name, &s.object); Code(err) == http.StatusNotFound {
		return s, nil
	} else if err != nil {
		return nil, err
	}
	return s, errors.Join(
		field(s.object, "type", &s.Type), field(s.object, "immutable", &s.Immutable), field(s.object, "data", &s.Data),
		field(s.object, "metadata", &s.metadata), field(s.metadata, "annotations", &s.Annotations))
}

func field[T any](object map[string]json.RawMessage, name string, dst *T) error {
	if raw := object[name]; raw != nil && string(raw) != "null" {
		return json.Unmarshal(raw, dst)
	}
	return nil
}

// PutSecret writes a Secret in one request, provided that nobody has changed,
// created or deleted it since GetSecret. If somebody has, the error's Code is 409 or 404.
func (c *Client) PutSecret(ctx context.Context, s *Secret) error {
	request := Request{Method: http.MethodPut, Path: secretsPath(s.namespace) + "/" + s.name}
	object, metadata := s.object, s.metadata
	if !s.Exists() {
		request = Request{Method: http.MethodPost, Path: secretsPath(s.namespace)}
		object = map[string]json.RawMessage{"apiVersion": encode("v1"), "kind": encode("Secret"), "type": encode(s.Type)}
		metadata = map[string]json.RawMessage{"name": encode(s.name)}
	}
	if metadata == nil {
		return errors.New("the API server sent a Secret without metadata")
	}
	metadata["annotations"] = encode(s.Annotations)
	object["metadata"], object["data"] = encode(metadata), encode(s.Data)
	request.Body = encode(object)
	return c.Do(ctx, request, nil)
}

// encode is only given values that cannot fail to encode.
func encode[T string | map[string]string | map[string][]byte | map[string]json.RawMessage](value T) json.RawMessage {
	data, _ := json.Marshal(value)
	return data
}

// MayUseSecret asks whether the client may use a verb on a Secret.
func (c *Client) MayUseSecret(ctx context.Context, verb, namespace, name string) (bool, error) {
	if verb == "create" {
		name = "" // the path of a create request has no name
	}
	attributes := encode(map[string]string{"verb": verb, "resource": "secrets", "namespace": namespace, "name": name})
	var review struct{ Status struct{ Allowed bool } }
	err := c.Do(ctx, Request{
		Method: http.MethodPost,
		Path:   "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
		Body:   []byte(`{"apiVersion":"authorization.k8s.io/v1","kind":"SelfSubjectAccessReview","spec":{"resourceAttributes":` + string(attributes) + `}}`),
	}, &review)
	return review.Status.Allowed, err
}
