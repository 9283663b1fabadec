package kubeconfig

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// maxSecret holds the API server's limit of 1 MiB, in base64, and the metadata.
const maxSecret = 4 << 20

// FromSecret reads a Secret with the credentials of reader, which may be for
// another cluster and needs the right to get it. The first that the Secret has
// of these counts: tls.crt with tls.key, token, or a kubeconfig under the key
// kubeconfig or value. Of a kubeconfig only the current user's embedded
// certificate or token is taken: never a server, a file or a command.
func FromSecret(reader *rest.Config, namespace, name string) Source {
	failed := func(err error) (Credential, error) {
		return Credential{}, fmt.Errorf("the Secret %q: %w", namespace+"/"+name, err)
	}
	address, addressErr := secretURL(reader, namespace, name)
	transport, transportErr := rest.TransportFor(reader)
	return func(ctx context.Context) (Credential, error) {
		if err := cmp.Or(addressErr, transportErr); err != nil {
			return failed(err)
		}
		data, err := getSecret(ctx, transport, address)
		if err != nil {
			return failed(err)
		}
		credential, err := secretCredential(data)
		if err != nil {
			return failed(err)
		}
		return credential, nil
	}
}

func secretURL(reader *rest.Config, namespace, name string) (string, error) {
	if faults := append(validation.IsDNS1123Label(namespace), validation.IsDNS1123Subdomain(name)...); len(faults) > 0 {
		return "", errors.New(strings.Join(faults, "; "))
	}
	server, _, err := rest.DefaultServerUrlFor(reader)
	if err != nil {
		return "", err
	}
	return server.JoinPath("api/v1/namespaces", namespace, "secrets", name).String(), nil
}

// getSecret uses no rest.Request, which logs bodies at a high verbosity.
func getSecret(ctx context.Context, transport http.RoundTripper, address string) (map[string][]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var answer struct {
		Data    map[string][]byte `json:"data"`
		Message string            `json:"message"`
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxSecret)).Decode(&answer)
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the API server answered %d: %s", response.StatusCode, answer.Message)
	}
	return answer.Data, err
}

func secretCredential(data map[string][]byte) (Credential, error) {
	switch {
	case len(data["tls.crt"]) > 0:
		return storedCertificate(data["tls.crt"], data["tls.key"])
	case len(data["token"]) > 0:
		return storedToken(string(data["token"])), nil
	case len(data["kubeconfig"]) > 0:
		return embeddedCredential(data["kubeconfig"])
	case len(data["value"]) > 0:
		return embeddedCredential(data["value"])
	}
	return Credential{}, errors.New("it has none of the keys tls.crt, token, kubeconfig and value")
}

func embeddedCredential(kubeconfig []byte) (Credential, error) {
	config, err := clientcmd.Load(kubeconfig)
	if err != nil {
		// The parser's error may quote the text.
		return Credential{}, errors.New("its kubeconfig is malformed")
	}
	if current := config.Contexts[config.CurrentContext]; current != nil {
		switch user := config.AuthInfos[current.AuthInfo]; {
		case user == nil:
		case len(user.ClientCertificateData) > 0:
			return storedCertificate(user.ClientCertificateData, user.ClientKeyData)
		case user.Token != "":
			return storedToken(user.Token), nil
		}
	}
	return Credential{}, errors.New("the current user of its kubeconfig embeds neither a certificate nor a token")
}
