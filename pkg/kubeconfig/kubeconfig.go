// Package kubeconfig lets Kubernetes clients use a credential that is replaced
// while they run. [RESTConfig] does that inside a client-go program, and
// [Config] for a program that reads a kubeconfig.
package kubeconfig

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
)

// Config describes a kubeconfig, for a program that you do not compile. It
// names files and embeds nothing, so it stays the same through every rotation.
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

	_ [0]func() // not comparable, so that it can gain a field of any type
}

// Marshal returns the kubeconfig as YAML.
func (c Config) Marshal() []byte {
	return kubeconfigfile.Config{Server: c.Server, CAFile: c.CAFile, CredentialFile: c.CredentialFile, Command: c.Command}.Marshal()
}

// ExecCredential returns an exec plugin's answer for the content of a
// credential file. The answer expires well before the certificate, so the
// client comes back for the next one in time.
func ExecCredential(credential []byte, now time.Time) ([]byte, error) {
	return kubeconfigfile.ExecCredential(credential, now)
}
