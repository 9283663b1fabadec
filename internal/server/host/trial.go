package host

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"net/url"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// trialCertificate is one kind of certificate that SPIRE issues under the root.
type trialCertificate struct {
	kind      string
	id        spiffeid.ID
	usage     x509.ExtKeyUsage
	subject   pkix.Name
	dnsNames  []string
	addresses []net.IP
}

// trialCertificates have a name and addresses that no CA has reason to list, since any may be enrolled later.
func trialCertificates(domain spiffeid.TrustDomain) ([]trialCertificate, error) {
	const name = "any-node"
	node := identity.Node{Name: name, Role: identity.KubeletClient}
	nodeID, err := node.ID(domain)
	if err != nil {
		return nil, err
	}
	return []trialCertificate{
		{kind: "the server's own certificate", id: identity.ServerID(domain), usage: x509.ExtKeyUsageServerAuth},
		{kind: "a node's client certificate", id: nodeID, usage: x509.ExtKeyUsageClientAuth, subject: node.Subject()},
		{
			kind: "a kubelet's serving certificate, which may have any name and address,", id: nodeID, usage: x509.ExtKeyUsageServerAuth,
			dnsNames: []string{name}, addresses: []net.IP{net.ParseIP("192.0.2.1"), net.ParseIP("2001:db8::1")},
		},
		{kind: "the certificate of an etcd client", id: nodeID, usage: x509.ExtKeyUsageClientAuth, dnsNames: []string{identity.EtcdClientName}},
	}, nil
}

// tryIssuing makes a signing CA below the root, as SPIRE does, and verifies one certificate of each
// kind as Kubernetes would. That finds every limit on usages, names and policies. It stores nothing.
func (a authority) tryIssuing(domain spiffeid.TrustDomain, now time.Time) error {
	trials, err := trialCertificates(domain)
	if err != nil {
		return err
	}
	key, err := identity.NewKey()
	if err != nil {
		return err
	}
	root := *a.certificate
	rootKey, ok := a.key.(crypto.Signer)
	if !ok { // the operator's own SPIRE has it; the limits do not depend on the key
		rootKey, root.PublicKey, root.PublicKeyAlgorithm = key, key.Public(), x509.ECDSA
	}
	issue := func(template, parent *x509.Certificate, signer crypto.Signer) (*x509.Certificate, error) {
		template.NotBefore, template.NotAfter, template.BasicConstraintsValid = now.Add(-time.Minute), now.Add(time.Minute), true
		der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
		if err != nil {
			return nil, fmt.Errorf("signing a certificate with it failed: %w", err)
		}
		return x509.ParseCertificate(der)
	}
	signingCA, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "trial"}, URIs: []*url.URL{domain.ID().URL()}, IsCA: true, KeyUsage: x509.KeyUsageCertSign,
	}, &root, rootKey)
	if err != nil {
		return err
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(), CurrentTime: now}
	options.Roots.AddCert(&root)
	options.Intermediates.AddCert(signingCA)
	for _, trial := range trials {
		leaf, err := issue(&x509.Certificate{
			Subject: trial.subject, URIs: []*url.URL{trial.id.URL()}, DNSNames: trial.dnsNames, IPAddresses: trial.addresses,
			KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}, signingCA, key)
		if err != nil {
			return err
		}
		options.KeyUsages = []x509.ExtKeyUsage{trial.usage}
		if _, err := leaf.Verify(options); err != nil {
			return fmt.Errorf("its extended key usage, name constraints or other extensions are too narrow: %s would not be valid under it: %w", trial.kind, err)
		}
	}
	return nil
}
