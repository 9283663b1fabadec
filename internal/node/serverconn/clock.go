package serverconn

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
)

// watchClock makes config notice a handshake that fails only by this machine's
// clock. gRPC turns such errors into text, so the returned function puts the
// clock's in place of the call's.
func (s Server) watchClock(config *tls.Config) (explain func(error) error) {
	var blame atomic.Pointer[error]
	verify := config.VerifyPeerCertificate
	config.VerifyPeerCertificate = func(chain [][]byte, verified [][]*x509.Certificate) error {
		err := verify(chain, verified)
		if err != nil {
			blame.Store(new(s.clockError(chain, time.Now())))
		}
		return err
	}
	return func(err error) error {
		if clock := blame.Load(); err != nil && clock != nil && *clock != nil {
			return *clock
		}
		return err
	}
}

// clockError bounds the clock's offset by the server's certificate, which SPIRE
// renews long before it ends. It is nil unless the chain was good in its own
// time, so that a stranger cannot make up an offset.
func (s Server) clockError(chain [][]byte, now time.Time) error {
	if len(chain) == 0 {
		return nil
	}
	leaf, err := x509.ParseCertificate(chain[0])
	if err != nil {
		return nil //nolint:nilerr // the handshake's own error says this
	}
	id, _, err := x509svid.ParseAndVerify(chain, s.Bundle, x509svid.WithTime(leaf.NotAfter))
	if err != nil || id != identity.ServerID(s.Bundle.TrustDomain()) {
		return nil //nolint:nilerr // and this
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
