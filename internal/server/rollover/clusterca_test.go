package rollover

import (
	"crypto/x509"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestWhatCannotBeTheNewClusterCA(t *testing.T) {
	old, parent, good := svidtest.NewCA(t).Root, svidtest.NewCA(t), svidtest.NewCA(t).Root
	chain := parent.Node("n1", identity.KubeletClient, time.Hour).Chain()
	leaf, root := chain[0], chain[1]
	edited := func(edit func(*x509.Certificate)) *x509.Certificate {
		changed := *good
		edit(&changed)
		return &changed
	}
	for _, tc := range []struct {
		ca   *x509.Certificate
		want string
	}{
		{good, "<nil>"},
		{leaf, "may not sign"},
		{edited(func(c *x509.Certificate) { c.IsCA = false }), "may not sign"},
		{edited(func(c *x509.Certificate) { c.KeyUsage = x509.KeyUsageCRLSign }), "may not sign"},
		{edited(func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }), "valid from"},
		{edited(func(c *x509.Certificate) { c.NotBefore = time.Now().Add(time.Hour) }), "valid from"},
		{old, "present CA's key"},
		{root, "is the SPIRE root"},
		{parent.Root, "has signed it"},
	} {
		if err := checkClusterCA(certset.Set{tc.ca}, certset.Set{old}, certset.Set{root}, time.Now()); !strings.Contains(fmt.Sprint(err), tc.want) {
			t.Errorf("got %v, want %q", err, tc.want)
		}
	}
}
