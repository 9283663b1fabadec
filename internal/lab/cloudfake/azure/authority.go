package azure

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net/http"
	"net/url"
	"sync"
	"time"
)

const repositoryPath = "/pkiops/certs"

// signingKey is made once, since RSA keys are slow to make.
var signingKey = sync.OnceValue(func() *rsa.PrivateKey { return must(rsa.GenerateKey(rand.Reader, 2048)) })

// authority has the shape of Azure's: the signer is two fetches away from a trusted root.
type authority struct {
	root, crossSigned, intermediate issuer
	signer                          *x509.Certificate
	generation                      int
	published                       map[string][]byte
}

type issuer struct {
	certificate *x509.Certificate
	key         crypto.Signer
}

func newAuthority() *authority {
	a := &authority{published: map[string][]byte{}}
	a.root = a.newIssuer("Fake Global Root", issuer{})
	a.crossSigned = a.newIssuer("Fake TLS Root - xsign", a.root)
	a.rotate(true)
	return a
}

// RotateIntermediate replaces the signer and the key of its issuer. With rename
// the issuer is published under a new name, and otherwise over the old one.
func (c *Cloud) RotateIntermediate(rename bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.authority.rotate(rename)
}

func (a *authority) rotate(rename bool) {
	if rename {
		a.generation++
	}
	a.intermediate = a.newIssuer(fmt.Sprintf("Fake TLS CA %02d", a.generation), a.crossSigned)
	a.signer = a.newSigner(func(*x509.Certificate) {})
}

func (a *authority) newIssuer(name string, parent issuer) issuer {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-24 * time.Hour), NotAfter: time.Now().AddDate(5, 0, 0),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	if parent.key == nil {
		parent = issuer{template, key}
	} else {
		template.IssuingCertificateURL = parent.urls()
	}
	certificate := parent.issue(template, key.Public())
	a.published[name+".crt"] = certificate.Raw
	return issuer{certificate, key}
}

// Signer returns another certificate for the signing key from the current
// issuer, with what edit changes in it.
func (c *Cloud) Signer(edit func(*x509.Certificate)) *x509.Certificate {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.authority.newSigner(edit)
}

func (a *authority) newSigner(edit func(*x509.Certificate)) *x509.Certificate {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "metadata.azure.com"},
		DNSNames:  []string{region + ".metadata.azure.com", "metadata.azure.com"},
		NotBefore: time.Now().Add(-24 * time.Hour), NotAfter: time.Now().AddDate(0, 0, 179),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		IssuingCertificateURL: a.intermediate.urls(),
	}
	edit(template)
	return a.intermediate.issue(template, signingKey().Public())
}

func (i issuer) issue(template *x509.Certificate, key crypto.PublicKey) *x509.Certificate {
	return must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, i.certificate, key, i.key))))
}

// urls are Microsoft's real ones, which the server's allow-list must pass. Its proofEndpoint leads here.
func (i issuer) urls() []string {
	file := repositoryPath + "/" + url.PathEscape(i.certificate.Subject.CommonName+".crt")
	return []string{"http://www.microsoft.com" + file, "http://caissuers.microsoft.com" + file}
}

func (c *Cloud) serveIssuer(w http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	der, ok := c.authority.published[r.PathValue("file")]
	c.mu.Unlock()
	if !ok {
		http.NotFound(w, r)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	_, _ = w.Write(der) // the caller has hung up
}
