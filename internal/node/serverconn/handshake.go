package serverconn

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
)

// rejection is why we did not accept the certificate that a server showed.
type rejection struct{ cause, mistake error }

// watchHandshake makes config record why it rejects a server, because gRPC passes
// on only the text. The returned function explains a call's error with that record.
func (s Server) watchHandshake(config *tls.Config) (explain func(error) error) {
	var last atomic.Pointer[rejection]
	verify := config.VerifyPeerCertificate
	config.VerifyPeerCertificate = func(chain [][]byte, verified [][]*x509.Certificate) error {
		err := verify(chain, verified)
		if err != nil {
			last.Store(&rejection{err, s.findMistake(chain)})
		}
		return err
	}
	return func(err error) error {
		rejected := last.Load()
		if err == nil || rejected == nil {
			return err
		}
		if _, unknown := errors.AsType[x509.UnknownAuthorityError](rejected.cause); unknown {
			err = hint.Wrap(err, "if the root was replaced while this machine was away, run the line that `spirelet-server join-command` prints now; if not, something else answers at that address")
		}
		return cmp.Or(rejected.mistake, err)
	}
}

// findMistake returns a wrong clock or trust domain that explains a rejected chain, or nil.
func (s Server) findMistake(chain [][]byte) error {
	if len(chain) == 0 {
		return nil
	}
	leaf, err := x509.ParseCertificate(chain[0])
	if err != nil {
		return nil //nolint:nilerr // the handshake's own error says this
	}
	return cmp.Or(s.clockError(leaf, chain, time.Now()), s.domainError(leaf, chain))
}

// domainError names the server's trust domain if we were given another. It is nil
// unless our roots verify the server, so that an impostor cannot suggest a domain.
func (s Server) domainError(leaf *x509.Certificate, chain [][]byte) error {
	id, err := x509svid.IDFromCert(leaf)
	if err != nil || id.MemberOf(s.Bundle.TrustDomain()) || id != identity.ServerID(id.TrustDomain()) {
		return nil //nolint:nilerr // the handshake's own error says this
	}
	if _, _, err := x509svid.ParseAndVerify(chain, x509bundle.FromX509Authorities(id.TrustDomain(), s.Bundle.X509Authorities())); err != nil {
		return nil //nolint:nilerr // the handshake's own error says this
	}
	return hint.Wrap(fmt.Errorf("the SPIRE server at %s has the trust domain %s, not %s", s.Address, id.TrustDomain(), s.Bundle.TrustDomain()),
		"run the line that `spirelet-server join-command` prints")
}

// clockError bounds the clock's offset by the server's certificate, which SPIRE
// renews long before it ends. It is nil unless the chain is valid apart from
// its dates, so that an impostor cannot make up an offset.
func (s Server) clockError(leaf *x509.Certificate, chain [][]byte, now time.Time) error {
	id, _, err := x509svid.ParseAndVerify(chain, s.Bundle, x509svid.WithTime(leaf.NotAfter))
	if err != nil || id != identity.ServerID(s.Bundle.TrustDomain()) {
		return nil //nolint:nilerr // the handshake's own error says this
	}
	var least time.Duration
	var direction string
	switch {
	case now.After(leaf.NotAfter):
		least, direction = now.Sub(leaf.NotAfter), "ahead of"
	case now.Before(leaf.NotBefore):
		least, direction = leaf.NotBefore.Sub(now), "behind"
	default:
		return nil
	}
	most := least + leaf.NotAfter.Sub(leaf.NotBefore)
	return hint.Wrap(fmt.Errorf("this machine's clock is between %s and %s %s the SPIRE server's", least.Truncate(time.Second), most.Round(time.Second), direction),
		"compare `timedatectl` here and on the server, and set the clock that is wrong; on a node, `spirelet doctor` gives the exact offset")
}
