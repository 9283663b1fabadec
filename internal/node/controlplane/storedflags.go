package controlplane

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/verifyrequest"
)

// StoredFlags are spirelet's settings for the API servers, as the configuration that kubeadm
// stores in the cluster has them. A host applies only what the next `kubeadm upgrade` would.
type StoredFlags struct {
	// ClusterCAFile is where the hosts have the cluster CA.
	ClusterCAFile string
	// TrustRoot is set from the start of an adoption until the cluster backs out. The rest count only with it.
	TrustRoot      bool
	VerifyKubelets bool
	// Authorize selects our authorization file, and NodeRestriction with it.
	Authorize bool
	// TokenLifetime is the longest life of a service account token, or zero.
	TokenLifetime    time.Duration
	NoTokenExtension bool

	// request is the ID of a request to verify kubelets now, or "".
	request string
}

// ReadStoredFlags reads the kubeadm-config ConfigMap. Every node has the right to.
func ReadStoredFlags(ctx context.Context, api *kubeapi.Client) (StoredFlags, error) {
	var object struct {
		Metadata struct{ Annotations map[string]string }
		Data     struct{ ClusterConfiguration string }
	}
	if err := api.Get(ctx, "/api/v1/namespaces/kube-system/configmaps/kubeadm-config", &object); err != nil {
		return StoredFlags{}, fmt.Errorf("reading the kubeadm-config ConfigMap: %w", err)
	}
	stored, err := parseStoredFlags(object.Data.ClusterConfiguration)
	if err != nil {
		return stored, fmt.Errorf("the kubeadm-config ConfigMap: %w", err)
	}
	stored.request = object.Metadata.Annotations[verifyrequest.Annotation]
	return stored, nil
}

// parseStoredFlags reads v1beta4, which every supported kubeadm stores.
func parseStoredFlags(text string) (stored StoredFlags, err error) {
	var config struct {
		CertificatesDir string `yaml:"certificatesDir"`
		APIServer       struct {
			Args []struct{ Name, Value string } `yaml:"extraArgs"`
		} `yaml:"apiServer"`
	}
	if err := yaml.Unmarshal([]byte(text), &config); err != nil {
		return stored, err
	}
	stored.ClusterCAFile = path.Join(cmp.Or(config.CertificatesDir, layout.PKIDir), "ca.crt")
	for _, arg := range config.APIServer.Args {
		switch arg.Name {
		case clientCAFlag:
			stored.TrustRoot = arg.Value == layout.APIServerCAFile
		case kubeletCAFlag:
			stored.VerifyKubelets = arg.Value == layout.APIServerCAFile
		case authorizationFlag:
			stored.Authorize = arg.Value == layout.AuthorizationFile
		case tokenExtensionFlag:
			stored.NoTokenExtension = arg.Value == "false"
		case tokenLifetimeFlag:
			if stored.TokenLifetime, err = time.ParseDuration(arg.Value); err != nil {
				return stored, fmt.Errorf("%s: %w", arg.Name, err)
			}
		}
	}
	return stored, nil
}
