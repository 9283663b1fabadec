package serverconn_test

import (
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// A test cannot set the clock, so here it is the server's that is off.
func TestAWrongClockIsNamedWithItsOffsetByTheRealServerOnly(t *testing.T) {
	ours, other, serverID := svidtest.NewCA(t), svidtest.NewCA(t), identity.ServerID(svidtest.Domain)
	by := func(offset time.Duration) func(*x509.Certificate) {
		return func(c *x509.Certificate) { c.NotBefore, c.NotAfter = c.NotBefore.Add(offset), c.NotAfter.Add(offset) }
	}
	const half = 30 * time.Minute
	for name, c := range map[string]struct {
		svid *workload.Credential
		want string
	}{
		"hours ahead":    {ours.Issue(serverID, time.Hour, by(-5*time.Hour-half)), `^this machine's clock is between 4h3\S+ and 5h3\S+ ahead of the SPIRE server's$`},
		"minutes behind": {ours.Issue(serverID, time.Hour, by(half)), `^this machine's clock is between 2\dm\S+ and 1h[23]\S+ behind the SPIRE server's$`},
		"another root":   {other.Issue(serverID, time.Hour, by(half)), `^the SPIRE server at`},
		"a node's SVID":  {ours.Node("node2", identity.KubeletServing, time.Hour, by(half)), `^the SPIRE server at`},
	} {
		t.Run(name, func(t *testing.T) {
			p := startFake(t, c.svid, nil, ours.Root)
			_, discoverErr := serverconn.Discover(t.Context(), p.address, svidtest.Domain, []identity.Digest{identity.CertDigest(ours.Root)})
			_, checkErr := serverconn.Server{Address: p.address, Bundle: ours.Bundle()}.Check(t.Context(), emptyProver{}, "")
			for _, err := range []error{discoverErr, checkErr} {
				if err == nil || !regexp.MustCompile(c.want).MatchString(err.Error()) || !strings.Contains(hint.Of(err), "clock") {
					t.Errorf("got %v (hint: %s), want %s", err, hint.Of(err), c.want)
				}
			}
			if p.hellos.Load() > 0 {
				t.Error("it was sent a hello")
			}
		})
	}
}

func TestAServerUnderAnotherRootGetsTheHintToJoinAgain(t *testing.T) {
	ours, other := svidtest.NewCA(t), svidtest.NewCA(t)
	p := startFake(t, other.Issue(identity.ServerID(svidtest.Domain), time.Hour), nil, ours.Root)
	_, discoverErr := serverconn.Discover(t.Context(), p.address, svidtest.Domain, []identity.Digest{identity.CertDigest(ours.Root)})
	_, checkErr := serverconn.Server{Address: p.address, Bundle: ours.Bundle()}.Check(t.Context(), emptyProver{}, "")
	for _, err := range []error{discoverErr, checkErr} {
		if !strings.Contains(hint.Of(err), "if the root was replaced") {
			t.Errorf("got %v (hint: %s)", err, hint.Of(err))
		}
	}
}

func TestAWrongTrustDomainIsNamedByTheRealServerOnly(t *testing.T) {
	ours, other, typo := svidtest.NewCA(t), svidtest.NewCA(t), spiffeid.RequireTrustDomainFromString("typo.example")
	for name, c := range map[string]struct {
		svid  *workload.Credential
		named bool
	}{
		"the server":    {ours.Issue(identity.ServerID(svidtest.Domain), time.Hour), true},
		"another root":  {other.Issue(identity.ServerID(svidtest.Domain), time.Hour), false},
		"a node's SVID": {ours.Node("node2", identity.KubeletServing, time.Hour), false},
	} {
		p := startFake(t, c.svid, nil, ours.Root)
		_, err := serverconn.Discover(t.Context(), p.address, typo, []identity.Digest{identity.CertDigest(ours.Root)})
		if err == nil || strings.HasSuffix(err.Error(), "has the trust domain "+svidtest.Domain.Name()+", not typo.example") != c.named {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

// kubeadm's join line has the API server's address, so operators give that by habit.
func TestAnotherServicesAddressGetsTheHintToCompareIt(t *testing.T) {
	web := httptest.NewUnstartedServer(http.NotFoundHandler())
	web.EnableHTTP2 = true
	web.StartTLS()
	defer web.Close()
	_, err := serverconn.Discover(t.Context(), web.Listener.Addr().String(), svidtest.Domain, []identity.Digest{{1}})
	if !strings.Contains(hint.Of(err), "`spirelet-server join-command` prints this address") {
		t.Errorf("got %v (hint: %s)", err, hint.Of(err))
	}
}
