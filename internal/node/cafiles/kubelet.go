package cafiles

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

const keylessName = "spirelet: no client CA"

// EnsureClientCA gives the kubelet a client CA file that admits no one, unless
// it has a usable one. The kubelet exits on a file that it cannot load.
func EnsureClientCA(root layout.Root) error {
	path := root.Path(layout.KubeletClientCAFile)
	if _, err := certset.Read(path); err == nil {
		return nil
	}
	placeholder, err := keylessCA(nil)
	if err == nil {
		_, err = atomicfile.Ensure(path, placeholder.PEM(), 0o644, 0o700)
	}
	return err
}

func (k *Keeper) keepClientCA(now Trusted, known knownCAs) error {
	current, _ := certset.Read(k.Root.Path(layout.KubeletClientCAFile)) // a damaged file is written again
	if !k.kubelet.Alive() {
		k.kubelet, _ = kubelet.Running(k.Root)
	}
	want := clientCAs(slices.DeleteFunc(slices.Clone(current), isKeyless), k.readKubeletAuth(), now, known)
	if len(want) == 0 {
		var err error
		if want, err = keylessCA(current); err != nil {
			return err
		}
	}
	return k.writeIfChanged(layout.KubeletClientCAFile, current, want)
}

// kubeletAuth is what is known of how the operator has configured the kubelet.
type kubeletAuth struct {
	// cas are those that it would trust without us, if casKnown.
	cas      certset.Set
	casKnown bool
	// mayAllowAll: it may let every client do everything. authorizes: the running
	// kubelet asks the API server. While neither is known, neither is set.
	mayAllowAll, authorizes bool
}

func (k *Keeper) readKubeletAuth() (s kubeletAuth) {
	args, running := k.kubelet.Args, k.kubelet.PID != 0
	if !running {
		args = []string{"--config=" + layout.KubeletConfigFile}
	}
	auth, err := kubelet.ReadAuth(k.Root, args)
	if err != nil {
		return kubeletAuth{}
	}
	s.mayAllowAll, s.authorizes = !auth.Webhook, auth.Webhook && running && auth.Changed.Before(k.kubelet.Started)
	if auth.ClientCAFile != "" {
		text, _ := plainfile.Read(k.Root.Path(auth.ClientCAFile))
		s.cas, _ = certset.Parse(text)
	}
	s.casKnown = (auth.ClientCAFile == "" || len(s.cas) > 0) && (running || s.mayAllowAll)
	return s
}

// clientCAs decides whom the kubelet authenticates. Every node's certificates
// chain to the SPIRE roots, so a kubelet that does not authorize its clients
// gets only the CAs that the operator gave it. If its authorization
// mode is unknown, it gets no new CA.
func clientCAs(current certset.Set, s kubeletAuth, now Trusted, known knownCAs) certset.Set {
	given := s.cas
	if !s.casKnown {
		given = certset.Union(s.cas, current)
	}
	want := given.Without(known.all()...)
	if s.authorizes || given.HasAny(known.ClusterCAs...) || !s.mayAllowAll && len(given) == 0 {
		want = certset.Union(now.ClusterCA, want)
	}
	if s.authorizes || s.cas.HasAny(known.Roots...) || !s.mayAllowAll && current.HasAny(known.Roots...) {
		want = certset.Union(want, now.Roots)
	}
	return want
}

func isKeyless(cert *x509.Certificate) bool { return cert.Subject.CommonName == keylessName }

// keylessCA returns a CA whose key was thrown away: the one in current, or a new one.
func keylessCA(current certset.Set) (certset.Set, error) {
	if i := slices.IndexFunc(current, isKeyless); i >= 0 {
		return current[i : i+1], nil
	}
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: keylessName}, NotBefore: time.Now(), NotAfter: time.Now().AddDate(1, 0, 0)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(der)
	return certset.Set{cert}, err
}
