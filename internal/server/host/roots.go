package host

import (
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// Roots are this server's root certificates. During a replacement, first Next is set, and then Old.
// Both are set if the next root was copied here before the last replacement was finished.
type Roots struct {
	Active, Next, Old *x509.Certificate
	// Revoked says that SPIRE has dropped Old, which nodes may still hold.
	Revoked bool
}

// ReadRoot returns the certificate that nodes pin and API servers trust.
func ReadRoot(root layout.Root) (*x509.Certificate, error) {
	certificates, err := certset.ReadSmall(root.Path(layout.RootCertFile))
	if err != nil {
		return nil, err
	}
	return certificates[0], nil
}

// ReadRoots treats a swap that has begun as finished.
func ReadRoots(root layout.Root) (r Roots, err error) {
	r.Revoked = exists(root.Path(layout.RevokedRootCertFile))
	for path, cert := range map[string]**x509.Certificate{
		layout.RootCertFile: &r.Active, layout.NextRootCertFile: &r.Next, layout.OldRootCertFile: &r.Old, layout.RevokedRootCertFile: &r.Old,
	} {
		found, err := certset.ReadSmall(root.Path(path))
		if err == nil {
			*cert = found[0]
		} else if path == layout.RootCertFile || !errors.Is(err, fs.ErrNotExist) {
			return Roots{}, err
		}
	}
	if r.Next != nil && r.Active.Equal(r.Old) {
		r.Active, r.Next = r.Next, nil
	}
	return r, nil
}

// All returns the roots that a join line pins.
func (r Roots) All() certset.Set {
	if r.Revoked {
		return certset.Set{r.Active}
	}
	return slices.DeleteFunc(certset.Set{r.Active, r.Next, r.Old}, func(cert *x509.Certificate) bool { return cert == nil })
}

// AddRoot stores the next root: the operator's CA, or with no files a new one.
// If there is one already, it stays. SPIRE does not sign under it yet.
func AddRoot(root layout.Root, domain spiffeid.TrustDomain, certFile, keyFile string, clusterCAs certset.Set) (*x509.Certificate, error) {
	roots, err := ReadRoots(root)
	if err != nil {
		return nil, err
	}
	var ca authority
	if certFile == "" {
		ca, err = newAuthority(domain, time.Now())
	} else {
		ca, err = readAuthority(certFile, keyFile)
	}
	switch {
	case err != nil:
		return nil, err
	case roots.Next != nil && (certFile == "" || roots.Next.Equal(ca.certificate)):
		return roots.Next, nil
	case roots.Next != nil:
		return nil, hint.Wrap(fmt.Errorf("another root has been added already, %s", identity.CertDigest(roots.Next)), "activate that one and retire the old one first")
	}
	err = cmp.Or(ca.check(time.Now(), clusterCAs), ca.tryIssuing(domain, time.Now()))
	if active := (certset.Set{roots.Active}); active.HasAny(identity.CertDigest(ca.certificate)) || active.Anchor(certset.Set{ca.certificate}) != nil {
		err = errors.New("it has the present root's key, or was signed by it")
	}
	if err != nil {
		return nil, unsuitableRoot(certFile, err)
	}
	return ca.certificate, ca.save(root.Path(layout.NextRootCertFile), root.Path(layout.NextRootKeyFile))
}

// ProbeNextRoot returns a client certificate under the next root that lasts
// some minutes. It names a user, and no group.
func ProbeNextRoot(root layout.Root, user string) (*tls.Certificate, error) {
	ca, err := readAuthority(root.Path(layout.NextRootCertFile), root.Path(layout.NextRootKeyFile))
	if err != nil {
		return nil, err
	}
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: user},
		NotBefore: time.Now().Add(-5 * time.Minute), NotAfter: time.Now().Add(5 * time.Minute),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, ca.certificate, key.Public(), ca.key)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}

// SwapRoot puts the next root where SPIRE reads it when it prepares a CA, and
// so destroys the old root's key. Its first write commits the swap; FinishSwap does the rest.
func SwapRoot(root layout.Root) error {
	active, err := ReadRoot(root)
	if err != nil {
		return err
	}
	if _, err := readAuthority(root.Path(layout.NextRootCertFile), root.Path(layout.NextRootKeyFile)); err != nil {
		return err
	}
	if err := atomicfile.Write(root.Path(layout.OldRootCertFile), certset.Set{active}.PEM(), 0o644); err != nil {
		return err
	}
	return FinishSwap(root)
}

// FinishSwap completes a swap that was interrupted. SPIRE does not start on a key
// and a certificate that do not match.
func FinishSwap(root layout.Root) error {
	old, err := certset.ReadSmall(root.Path(layout.OldRootCertFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	// The certificate moves last. Once it has, these files are a later root's.
	if active, err := ReadRoot(root); err != nil || !active.Equal(old[0]) {
		return err
	}
	for _, move := range [][2]string{{layout.NextRootKeyFile, layout.RootKeyFile}, {layout.NextRootCertFile, layout.RootCertFile}} {
		if err := os.Rename(root.Path(move[0]), root.Path(move[1])); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// UnpinOldRoot takes a revoked root out of the join line.
func UnpinOldRoot(root layout.Root) error {
	return os.Rename(root.Path(layout.OldRootCertFile), root.Path(layout.RevokedRootCertFile))
}

// ForgetOldRoot ends a replacement.
func ForgetOldRoot(root layout.Root) error { return os.Remove(root.Path(layout.RevokedRootCertFile)) }
