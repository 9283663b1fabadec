package policy

import (
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// Cloud returns how to reach one cloud, and its pools' scopes. It has no Client.
func (p *Policy) Cloud(kind string) cloud.Config {
	config := cloud.Config{Settings: p.Clouds[kind]}
	for _, pool := range p.Pools {
		if pool.Cloud == kind && !slices.Contains(config.Scopes, pool.Scope) {
			config.Scopes = append(config.Scopes, pool.Scope)
		}
	}
	return config
}

func (p *Policy) readCloud(key, v yamlfile.Value) error {
	var kind string
	if err := yamlfile.Scalar(&kind, parseCloud)(key); err != nil {
		return err
	}
	var s cloud.Settings
	fields := yamlfile.Fields{
		"apiEndpoint":   yamlfile.Scalar(&s.APIEndpoint, parseEndpoint),
		"proofEndpoint": yamlfile.Scalar(&s.ProofEndpoint, parseEndpoint),
		"loginEndpoint": yamlfile.Scalar(&s.LoginEndpoint, parseEndpoint),
		"tlsCAFile":     yamlfile.Scalar(&s.TLSCAFile, yamlfile.ParsePath),
		"signerCAFile":  yamlfile.Scalar(&s.SignerCAFile, yamlfile.ParsePath),
		"partition": yamlfile.Scalar(&s.Partition, map[string]func(string) (string, error){
			cloud.AWS:   yamlfile.OneOf("aws", "aws-cn", "aws-us-gov"),
			cloud.GCP:   parseUniverse,
			cloud.Azure: yamlfile.OneOf("usgovernment", "china"),
		}[kind]),
	}
	err := v.Read(fields)
	p.Clouds[kind] = s
	return err
}

func parseUniverse(s string) (string, error) {
	domain, err := ParseName(s)
	if err != nil {
		return "", fmt.Errorf("%.80q is not a universe domain such as googleapis.com", s)
	}
	return domain, nil
}

func parseEndpoint(s string) (string, error) {
	u, err := url.Parse(strings.ReplaceAll(s, "{region}", "region"))
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return "", fmt.Errorf("%.200q is not an https URL", s)
	}
	return s, nil
}
