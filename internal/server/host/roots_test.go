package host

import (
	"os"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/layout"
)

func TestARootCopiedHereBeforeTheLastOneWasRetiredIsNotSwappedIn(t *testing.T) {
	root := layout.Root(t.TempDir())
	store := func(certFile, keyFile string) authority {
		ca, err := newAuthority(spiffeid.RequireTrustDomainFromString("example.org"), time.Now())
		if err == nil {
			err = ca.save(root.Path(certFile), root.Path(keyFile))
		}
		if err != nil {
			t.Fatal(err)
		}
		return ca
	}
	store(layout.RootCertFile, layout.RootKeyFile)
	second := store(layout.NextRootCertFile, layout.NextRootKeyFile)
	if err := SwapRoot(root); err != nil {
		t.Fatal(err)
	}
	third := store(layout.NextRootCertFile, layout.NextRootKeyFile)
	if err := FinishSwap(root); err != nil {
		t.Fatal(err)
	}
	if roots, err := ReadRoots(root); err != nil || !roots.Active.Equal(second.certificate) || !roots.Next.Equal(third.certificate) {
		t.Errorf("the third root took the second one's place: %v", err)
	}
	if _, err := readAuthority(root.Path(layout.RootCertFile), root.Path(layout.RootKeyFile)); err != nil {
		t.Error(err)
	}
	if info, err := os.Stat(root.Path(layout.RootKeyFile)); err != nil || info.Mode() != 0o600 {
		t.Errorf("the key is not root's alone: %v", err)
	}
}
