package kubeapi

import (
	"crypto/tls"
	"errors"
	"fmt"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
)

// FromKubeconfig returns a client with the context's certificate or token. It
// runs no plugin: that would be a process of the daemon's unit, and get its SVIDs.
func FromKubeconfig(context kubeconfigfile.Context) (*Client, error) {
	if !strings.HasPrefix(context.Server, "https://") {
		return nil, fmt.Errorf("the server %q is not an https URL", context.Server)
	}
	if file := context.PluginFile(); file != "" {
		context.Cert, context.Key = kubeconfigfile.Part{File: file}, kubeconfigfile.Part{File: file}
	}
	ca, caErr := context.CA.Load()
	cert, certErr := context.Cert.Load()
	key, keyErr := context.Key.Load()
	token, tokenErr := context.Token.Load()
	if err := errors.Join(caErr, certErr, keyErr, tokenErr); err != nil {
		return nil, err
	}
	if len(cert) == 0 && len(token) == 0 {
		return nil, hint.Wrap(errors.New("it has neither a client certificate nor a token"), "spirelet runs no exec plugin or auth provider but its own")
	}
	var pair *tls.Certificate
	if len(cert) > 0 {
		parsed, err := tls.X509KeyPair(cert, key)
		if err != nil {
			return nil, err
		}
		pair = &parsed
	}
	client, err := New(context.Server, ca, pair)
	if err != nil {
		return nil, err
	}
	return client.WithToken(strings.TrimSpace(string(token))), nil
}
