// Package kubeconfigfile lets Kubernetes clients use a credential file that is
// replaced while they run. It is the part of pkg/kubeconfig that needs no
// client-go, which the node's binary does not link.
package kubeconfigfile

import (
	"encoding/base64"

	"go.yaml.in/yaml/v3"
)

const pluginVerb = "credential"

// Config describes a kubeconfig. One that names files stays the same through
// every rotation.
type Config struct {
	// Server is the API server's URL.
	Server string
	// CAFile verifies the API server.
	CAFile string
	// CredentialFile is one PEM file with the certificate, its chain and the key.
	CredentialFile string
	// Command is the path of spirelet, which the client then runs as its exec
	// plugin. Without it the client reads CredentialFile itself, but only every
	// five minutes, which is too seldom for lifetimes under fifteen.
	Command string
	// CA, Certificate and Key are PEM to embed, in place of the files.
	CA, Certificate, Key []byte
}

type document struct {
	APIVersion     string  `yaml:"apiVersion"`
	Kind           string  `yaml:"kind"`
	Clusters       []entry `yaml:"clusters"`
	Users          []entry `yaml:"users"`
	Contexts       []entry `yaml:"contexts"`
	CurrentContext string  `yaml:"current-context"`
}

type entry struct {
	Name    string      `yaml:"name"`
	Cluster cluster     `yaml:"cluster,omitempty"`
	User    user        `yaml:"user,omitempty"`
	Context userCluster `yaml:"context,omitempty"`
}

type cluster struct {
	Server string `yaml:"server"`
	CAFile string `yaml:"certificate-authority,omitempty"`
	CAData string `yaml:"certificate-authority-data,omitempty"`
}

type user struct {
	CertFile  string     `yaml:"client-certificate,omitempty"`
	KeyFile   string     `yaml:"client-key,omitempty"`
	CertData  string     `yaml:"client-certificate-data,omitempty"`
	KeyData   string     `yaml:"client-key-data,omitempty"`
	Token     string     `yaml:"token,omitempty"`
	TokenFile string     `yaml:"tokenFile,omitempty"`
	Exec      execPlugin `yaml:"exec,omitempty"`
}

type execPlugin struct {
	APIVersion      string   `yaml:"apiVersion"`
	Command         string   `yaml:"command"`
	Args            []string `yaml:"args"`
	InteractiveMode string   `yaml:"interactiveMode"`
}

type userCluster struct {
	Cluster string `yaml:"cluster"`
	User    string `yaml:"user"`
}

// Marshal returns the kubeconfig as YAML.
func (c Config) Marshal() []byte {
	embed := base64.StdEncoding.EncodeToString
	// Never both: client-go silently ignores a plugin beside a certificate.
	auth := user{CertFile: c.CredentialFile, KeyFile: c.CredentialFile, CertData: embed(c.Certificate), KeyData: embed(c.Key)}
	if c.Command != "" {
		auth = user{Exec: execPlugin{execAPIVersion, c.Command, []string{pluginVerb, c.CredentialFile}, "Never"}}
	}
	const name = "spirelet"
	// Structs of strings always encode.
	data, _ := yaml.Marshal(document{
		APIVersion:     "v1",
		Kind:           "Config",
		Clusters:       []entry{{Name: name, Cluster: cluster{c.Server, c.CAFile, embed(c.CA)}}},
		Users:          []entry{{Name: name, User: auth}},
		Contexts:       []entry{{Name: name, Context: userCluster{name, name}}},
		CurrentContext: name,
	})
	return data
}
