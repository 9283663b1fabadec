package authorizer

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	apiGroup = "apiserver.config.k8s.io/"
	kind     = "AuthorizationConfiguration"

	webhookType = "Webhook"
	// The API server's own limits.
	maxTimeout    = 30 * time.Second
	maxConditions = 64
	maxName       = 253
)

// configuration is Kubernetes' AuthorizationConfiguration. Its three versions have the same fields.
type configuration struct {
	APIVersion  string `yaml:"apiVersion"`
	Kind        string `yaml:"kind"`
	Authorizers chain  `yaml:"authorizers"`
}

// chain is the authorizers, in the order in which they are asked.
type chain []entry

type entry struct {
	Type    string   `yaml:"type"`
	Name    string   `yaml:"name"`
	Webhook *webhook `yaml:"webhook,omitempty"`
}

type webhook struct {
	Timeout           string      `yaml:"timeout"`
	AuthorizedTTL     string      `yaml:"authorizedTTL,omitempty"`
	UnauthorizedTTL   string      `yaml:"unauthorizedTTL,omitempty"`
	CacheAuthorized   *bool       `yaml:"cacheAuthorizedRequests,omitempty"`
	CacheUnauthorized *bool       `yaml:"cacheUnauthorizedRequests,omitempty"`
	ReviewVersion     string      `yaml:"subjectAccessReviewVersion"`
	ConditionVersion  string      `yaml:"matchConditionSubjectAccessReviewVersion,omitempty"`
	FailurePolicy     string      `yaml:"failurePolicy"`
	Connection        connection  `yaml:"connectionInfo"`
	Conditions        []condition `yaml:"matchConditions,omitempty"`
}

type connection struct {
	Type       string `yaml:"type"`
	Kubeconfig string `yaml:"kubeConfigFile"`
}

type condition struct {
	Expression string `yaml:"expression"`
}

func builtIn(mode string) entry { return entry{Type: mode, Name: strings.ToLower(mode)} }

func kubeconfigAt(path string) connection { return connection{"KubeConfigFile", path} }

// encode returns the file in the version that Kubernetes has had since 1.32.
func (c chain) encode() []byte {
	var text bytes.Buffer
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(configuration{apiGroup + "v1", kind, c}), encoder.Close()); err != nil {
		panic(err) // these types have only strings and booleans
	}
	return text.Bytes()
}

func (c chain) String() string {
	names := make([]string, len(c))
	for i, l := range c {
		if names[i] = l.Type; l.Type == webhookType {
			names[i] += " " + l.Name
		}
	}
	return strings.Join(names, ", ")
}

// parseSite returns the authorizers of a file, without ours. It refuses all that an API server
// refuses, except faults in CEL and fields that only later versions know.
func parseSite(text []byte) (chain, error) {
	var file configuration
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(&file); errors.Is(err, io.EOF) {
		return nil, errors.New("it is empty")
	} else if err != nil {
		return nil, err
	}
	if file.Kind != kind || !slices.Contains([]string{apiGroup + "v1", apiGroup + "v1beta1", apiGroup + "v1alpha1"}, file.APIVersion) {
		return nil, fmt.Errorf("it is not an %s of %sv1", kind, apiGroup)
	}
	site := slices.DeleteFunc(file.Authorizers, func(l entry) bool { return l.Name == layout.DenyAuthorizer })
	return site, site.check()
}

var subdomain = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$`)

func (c chain) check() error {
	if len(c) == 0 {
		return errors.New("it has no authorizer")
	}
	for i, l := range c {
		err := l.check()
		if slices.ContainsFunc(c[:i], func(earlier entry) bool { return earlier.Name == l.Name }) {
			err = errors.New("it is there twice")
		}
		if err != nil {
			return fmt.Errorf("authorizer %d, %.80q: %w", i+1, l.Name, err)
		}
	}
	return nil
}

func (l entry) check() error {
	switch l.Type {
	case "Node", "RBAC", "ABAC", "AlwaysAllow", "AlwaysDeny":
		if want := builtIn(l.Type); l != want {
			return fmt.Errorf("the type %s needs the name %s, and no webhook", l.Type, want.Name)
		}
		return nil
	case webhookType:
		if len(l.Name) > maxName || !subdomain.MatchString(l.Name) {
			return errors.New("its name is not a DNS subdomain")
		}
		return l.Webhook.check()
	}
	return fmt.Errorf("Kubernetes has no type %.80q", l.Type) //nolint:staticcheck // a proper noun
}

func (w *webhook) check() error {
	if w == nil {
		return errors.New("it lacks webhook")
	}
	for _, ttl := range []string{w.AuthorizedTTL, w.UnauthorizedTTL} {
		if d, err := time.ParseDuration(ttl); ttl != "" && (err != nil || d < 0) {
			return fmt.Errorf("the TTL %.80q is not a duration such as 30s", ttl)
		}
	}
	switch timeout, _ := time.ParseDuration(w.Timeout); {
	case timeout <= 0 || timeout > maxTimeout:
		return fmt.Errorf("timeout must be a duration above 0s and up to %s", maxTimeout)
	case w.ReviewVersion != "v1" && w.ReviewVersion != "v1beta1":
		return errors.New("subjectAccessReviewVersion must be v1 or v1beta1")
	case w.ConditionVersion != "v1" && (w.ConditionVersion != "" || len(w.Conditions) > 0):
		return errors.New("matchConditionSubjectAccessReviewVersion must be v1")
	case w.FailurePolicy != "NoOpinion" && w.FailurePolicy != "Deny":
		return errors.New("failurePolicy must be NoOpinion or Deny")
	case w.Connection != kubeconfigAt(w.Connection.Kubeconfig) || !filepath.IsAbs(w.Connection.Kubeconfig):
		return errors.New("connectionInfo needs the type KubeConfigFile, and an absolute path as kubeConfigFile")
	case len(w.Conditions) > maxConditions:
		return fmt.Errorf("it has more than %d matchConditions", maxConditions)
	}
	for i, c := range w.Conditions {
		if strings.TrimSpace(c.Expression) == "" || slices.Contains(w.Conditions[:i], c) {
			return fmt.Errorf("match condition %d is empty, or is there twice", i+1)
		}
	}
	return nil
}
