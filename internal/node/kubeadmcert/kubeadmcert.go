// Package kubeadmcert handles the client certificate of a plain kubeadm node:
// the long-lived one, signed by the cluster CA, that the kubelet rotates itself.
package kubeadmcert

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

const (
	// lifetime and backdate are kubeadm's.
	lifetime = 365 * 24 * time.Hour
	backdate = 5 * time.Minute
)

// PEM is a certificate followed by its key.
type PEM []byte

// Combine returns the certificate and key of a kubeconfig.
func Combine(conf kubelet.Conf) PEM {
	return slices.Concat(conf.ClientCert, []byte("\n"), conf.ClientKey)
}

// Pair parses the PEM.
func (p PEM) Pair() (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(p, p)
	return &pair, err
}

// NodeName returns the node that the first certificate in data stands for.
func NodeName(data []byte) (string, error) {
	chain, err := certset.Parse(data)
	if err != nil {
		return "", fmt.Errorf("there is no client certificate that can be read: %w", err)
	}
	if len(chain) == 0 {
		return "", errors.New("there is no client certificate")
	}
	user := chain[0].Subject.CommonName
	name, ok := strings.CutPrefix(user, identity.NodeUserPrefix)
	if !ok {
		return "", fmt.Errorf("the certificate is for %q, which is not a node", user)
	}
	return name, nil
}

// Sign makes a certificate with the cluster CA's key, as `kubeadm init` does for
// the first node.
func Sign(root layout.Root, node string, now time.Time) (PEM, error) {
	ca, err := tls.LoadX509KeyPair(root.Path(layout.ClusterCAFile), root.Path(layout.ClusterCAKeyFile))
	if err != nil {
		return nil, fmt.Errorf("reading %s and its key: %w", layout.ClusterCAFile, err)
	}
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               kubeapi.KubeletSubject(node),
		NotBefore:             now.Add(-backdate),
		NotAfter:              slices.MinFunc([]time.Time{now.Add(lifetime), ca.Leaf.NotAfter}, time.Time.Compare),
		KeyUsage:              x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, key.Public(), ca.PrivateKey)
	if err != nil {
		return nil, err
	}
	return withKey(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), key)
}

func withKey(certs []byte, key *ecdsa.PrivateKey) (PEM, error) {
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return nil, err
	}
	return slices.Concat(certs, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})), nil
}
