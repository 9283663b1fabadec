package rollover

import (
	"context"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/server/health"
)

// RenewSigningCA replaces this server's signing CA if that is not valid yet. It leaves a good one
// alone: SPIRE would forget the CA before it, without which it cannot taint or revoke an old root.
func (r *Rollover) RenewSigningCA(ctx context.Context) error {
	observer := health.Observer{Root: r.root, Settings: r.settings, Registry: r.registry}
	// This also shows that SPIRE answers. It would sign with a CA that it could not save, and lose it at its restart.
	if err := r.registry.TryWrite(ctx); err != nil {
		return err
	}
	if facts := observer.Certificates(ctx); !facts.CAIsAhead() {
		r.Report("the signing CA is not dated ahead, so it stays")
		return facts.CertificateFault()
	}
	if err := r.Confirm(fmt.Sprintf("This host's clock says %s. If that is right, replace the signing CA?", time.Now().UTC().Format(time.RFC3339))); err != nil {
		return err
	}
	if err := r.registry.RenewCA(ctx); err != nil {
		return err
	}
	r.Report("the signing CA is replaced; within half a minute systemd restarts SPIRE, and nodes can connect again")
	return nil
}
