package join

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/authorizer"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/pkg/attest"
)

const (
	// leavingTimeout bounds the attestation, which is optional: in an emergency the server may be down.
	leavingTimeout = 20 * time.Second
	// denialLiftTime is for the list to reach the API servers, and for them to load it.
	denialLiftTime = 30 * time.Second
)

// liftDenial makes the API servers accept this node's kubeadm certificate. It asks the SPIRE server, if that answers. On
// a control-plane host it also takes the deny list out of the local file, which no daemon will update from now on.
func (r *reverting) liftDenial(ctx context.Context) (err error) {
	if r.stoppedDenying, err = authorizer.Stop(r.root); err != nil {
		return fmt.Errorf("taking the deny list out of %s: %w", layout.AuthorizationFile, err)
	} else if r.stoppedDenying {
		r.warn("This host's API server no longer denies revoked machines")
	}
	r.step("attest", "Telling the server that this node leaves")
	err = r.attestLeaving(ctx)
	if r.toldServer = err == nil; err != nil {
		r.warn("The server was not told, so the deny list may still select this node's certificates of kubeadm's: %v", err)
		if _, refused := errors.AsType[*attest.Refusal](err); refused {
			r.warn("%s", hint.Of(err))
		}
	}
	return nil
}

// resumeDenial puts the deny list back, after a failed run that leaves the host on spirelet.
func (r *reverting) resumeDenial() error {
	if !r.stoppedDenying || r.found.owner != spirelet {
		return nil
	}
	return authorizer.Resume(r.root)
}

func (r *reverting) attestLeaving(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, leavingTimeout)
	defer cancel()
	settings, err := config.Load(r.root.Path(layout.ConfigFile))
	if err != nil {
		return err
	}
	server, err := serverconn.Load(r.root, settings.Server, settings.TrustDomain)
	if err != nil {
		return err
	}
	prover, err := prover.Prover(settings, r.root)
	if err != nil {
		return err
	}
	_, err = server.Check(ctx, prover, "", func(request *attest.Request) { request.Leaving = true })
	return err
}

// whoAmI asks the API server for our user. After liftDenial it waits for the denial to end.
func (r *reverting) whoAmI(ctx context.Context, api *kubeapi.Client) (user string, err error) {
	patience := time.Duration(0)
	if r.toldServer || r.stoppedDenying {
		patience = denialLiftTime
	}
	_ = poll(ctx, patience, func(ctx context.Context) error {
		if user, err = api.WhoAmI(ctx); kubeapi.Denied(err) {
			return err
		}
		return nil
	})
	if kubeapi.Denied(err) {
		err = hint.Wrap(err, "with SPIRE up, see `spirelet-server doctor`; without, run `spirelet control-plane stop-denying` on every control-plane host. Then run this again")
	}
	return user, err
}
