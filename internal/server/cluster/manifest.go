package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"strings"
	"text/template"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/spirelet/spirelet/deploy"
)

const (
	documentSeparator = "---\n"
	yamlType          = "application/yaml"
)

// Manifest is one object from deploy/kubernetes.
type Manifest struct {
	text []byte
	head struct {
		APIVersion string `json:"apiVersion"`
		Kind       string `json:"kind"`
		object
	}
}

// values fill in the templates. Each enters as JSON, which is both YAML and CEL.
type values struct {
	Names, Users                         []string
	Config, CopiedFrom, Image, APIServer string
}

func render(file string, v values) ([]Manifest, error) {
	// Not null: CEL needs a list.
	v.Names, v.Users = append([]string{}, v.Names...), append([]string{}, v.Users...)
	toJSON := func(value any) (string, error) {
		text, err := json.Marshal(value)
		return string(text), err
	}
	parsed, err := template.New(file).Funcs(template.FuncMap{"json": toJSON}).ParseFS(deploy.Manifests, path.Join("kubernetes", file))
	if err != nil {
		return nil, err
	}
	var text bytes.Buffer
	if err := parsed.Execute(&text, v); err != nil {
		return nil, err
	}
	var manifests []Manifest
	for document := range strings.SplitAfterSeq(text.String(), "\n"+documentSeparator) {
		m := Manifest{text: []byte(strings.TrimSuffix(document, documentSeparator))}
		if err := yaml.Unmarshal(m.text, &m.head); err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		manifests = append(manifests, m)
	}
	return manifests, nil
}

// YAML returns the manifest as one document of a stream.
func (m Manifest) YAML() string { return documentSeparator + string(m.text) }

func (m Manifest) String() string {
	return m.head.Kind + " " + path.Join(m.head.Metadata.Namespace, m.head.Metadata.Name)
}

func (m Manifest) collection() string {
	prefix := "/apis/" + m.head.APIVersion
	if m.head.APIVersion == "v1" {
		prefix = "/api/v1"
	}
	if namespace := m.head.Metadata.Namespace; namespace != "" {
		prefix += "/namespaces/" + namespace
	}
	return prefix + "/" + strings.Replace(strings.ToLower(m.head.Kind)+"s", "policys", "policies", 1)
}

func (m Manifest) path() string { return m.collection() + "/" + m.head.Metadata.Name }

func (c *Client) apply(ctx context.Context, report Report, manifests ...Manifest) error {
	for _, m := range manifests {
		if err := c.send(ctx, http.MethodPatch, m.path()+"?force=true&fieldManager="+fieldManager, string(types.ApplyPatchType), m.text); err != nil {
			return fmt.Errorf("applying %s: %w", m, err)
		}
		report("applied %s", m)
	}
	return nil
}

func (c *Client) create(ctx context.Context, m Manifest) error {
	return c.send(ctx, http.MethodPost, m.collection()+"?fieldManager="+fieldManager, yamlType, m.text)
}

// deleteAll deletes the objects of a file, the last first: a binding goes before its policy.
func (c *Client) deleteAll(ctx context.Context, report Report, file string) error {
	manifests, err := render(file, values{})
	if err != nil {
		return err
	}
	for i := len(manifests) - 1; i >= 0; i-- {
		existed, err := c.delete(ctx, manifests[i].path())
		if err != nil {
			return fmt.Errorf("deleting %s: %w", manifests[i], err)
		}
		if existed {
			report("deleted %s", manifests[i])
		}
	}
	return nil
}
