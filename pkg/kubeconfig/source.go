package kubeconfig

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/pkg/workload"
)

// maxFile is far above any credential or CA bundle.
const maxFile = 1 << 20

// Source returns the credential to use from now on. One [RESTConfig] never calls
// it twice at once. It must return when ctx ends, which is after ten seconds,
// and must not use the configuration that it feeds. Its errors are reported as
// they are, so keep secrets out of them.
//
// A function of yours is called only when a renewal is due or the API server
// refuses, so it may mint a credential each time. The sources of this package
// are also asked once a minute.
type Source func(ctx context.Context) (Credential, error)

// FromWorkloadAPI takes the X.509 SVID with this ID from a SPIFFE Workload API,
// such as "unix:///run/spire/agent.sock".
func FromWorkloadAPI(address string, id spiffeid.ID) Source {
	return func(ctx context.Context) (Credential, error) {
		ctx, found := context.WithCancel(ctx)
		defer found()
		var svid *workload.Credential
		cause := errors.New("it does not answer")
		// An agent that has just started may lack the SVID for a moment.
		err := workload.Watch(ctx, address, id.TrustDomain(), func(update workload.Update) {
			if cause = update.Err; cause == nil {
				cause = errors.New("it offers this process only other IDs")
			}
			for _, offered := range update.Credentials {
				if offered.ID() == id && (svid == nil || offered.Leaf().NotAfter.After(svid.Leaf().NotAfter)) {
					svid = offered
					found()
				}
			}
		})
		if err != nil {
			cause = err
		}
		if svid == nil {
			return Credential{}, fmt.Errorf("no SVID for %s from the Workload API at %s: %w", id, address, cause)
		}
		return Credential{Certificate: svid.TLS(), followed: true}, nil
	}
}

// FromCertificateFiles reads a certificate with its chain, and its key, as PEM.
// Both may be in one file.
func FromCertificateFiles(certFile, keyFile string) Source {
	return func(context.Context) (Credential, error) {
		chain, err := readFile(certFile)
		key := chain
		if err == nil && keyFile != certFile {
			key, err = readFile(keyFile)
		}
		if err != nil {
			return Credential{}, err
		}
		credential, err := storedCertificate(chain, key)
		if err != nil {
			return Credential{}, fmt.Errorf("%s: %w", certFile, err)
		}
		return credential, nil
	}
}

// FromTokenFile reads a bearer token, such as a pod's projected one.
func FromTokenFile(path string) Source {
	return func(context.Context) (Credential, error) {
		data, err := readFile(path)
		if err != nil {
			return Credential{}, err
		}
		credential := storedToken(string(data))
		if credential.Token == "" {
			return Credential{}, fmt.Errorf("%s is empty", path)
		}
		return credential, nil
	}
}

func storedCertificate(chain, key []byte) (Credential, error) {
	pair, err := tls.X509KeyPair(chain, key)
	return Credential{Certificate: &pair, followed: true}, err
}

func storedToken(text string) Credential {
	return Credential{Token: strings.TrimSpace(text), followed: true}
}

func readFile(path string) ([]byte, error) {
	// A pipe could block for ever.
	if info, err := os.Stat(path); err == nil && (!info.Mode().IsRegular() || info.Size() > maxFile) {
		return nil, fmt.Errorf("%s is not a regular file of at most 1 MiB", path)
	}
	return os.ReadFile(path)
}
