package controlplane

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"slices"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
)

// AddEtcdClientName signs the first certificate of a file again, with the name added. Its
// key, subject, usages and expiry stay, and so does the rest of the file.
// Once etcd requires identity.EtcdClientName, it does so of every client, whatever the client's CA.
func AddEtcdClientName(ca tls.Certificate, path string) (changed bool, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return false, err
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return false, err
	}
	block, rest := pem.Decode(text)
	if block == nil || block.Type != "CERTIFICATE" {
		return false, fmt.Errorf("%s does not begin with a PEM certificate", path)
	}
	cert, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	if cert.IsCA || cert.CheckSignatureFrom(ca.Leaf) != nil {
		return false, fmt.Errorf("%s is not a client certificate that etcd's CA signed", path)
	}
	if slices.Contains(cert.DNSNames, identity.EtcdClientName) {
		return false, nil
	}
	cert.SerialNumber, cert.DNSNames = nil, append(cert.DNSNames, identity.EtcdClientName)
	if block.Bytes, err = x509.CreateCertificate(rand.Reader, cert, ca.Leaf, cert.PublicKey, ca.PrivateKey); err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	comment := text[:bytes.Index(text, []byte("-----BEGIN"))]
	return true, atomicfile.Write(path, slices.Concat(comment, pem.EncodeToMemory(block), rest), info.Mode().Perm())
}
