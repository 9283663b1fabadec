// Package authorizer keeps the authorization file of this host's API server. The file has one webhook
// that selects the callers on the deny list and that nothing answers, and then the site's own authorizers.
// An API server does not start without the file, so nothing here deletes it or writes it in part.
package authorizer

import (
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

// Prepared reports whether this host is to have the files: `control-plane prepare` of any release has
// run since the last `kubeadm reset`, or the API server's manifest names them.
func Prepared(root layout.Root) bool {
	return root.Has(layout.APIServerCAFile) && !kubelet.WasReset(root) || controlplane.ManifestUsesAuthorizationFile(root)
}

// Options are those of Prepare. All are optional.
type Options struct {
	// Authorizers is an AuthorizationConfiguration, which replaces the site's authorizers untried.
	Authorizers []byte
	// Flags do the same with an API server's flags, each as --NAME=VALUE.
	Flags []string
	// List must have been verified. A host's first API server then denies from its start.
	List *denylist.List
}

// Prepare writes the files, and undoes Stop. It returns the names of the site's authorizers, for display.
func Prepare(root layout.Root, options Options) (string, error) {
	h, err := update(root, func(h *host) error {
		if h.Stopped {
			// Dropping the list also recovers a host whose serial is ahead of a server that was set up again.
			h.Stopped, h.List, h.Written = false, denylist.List{}, uptimeMark{}
		}
		h.take(options.List)
		if options.Authorizers != nil {
			return h.replaceSite(options.Authorizers)
		}
		if options.Flags != nil {
			return h.replaceFlags(options.Flags)
		}
		if h.followSite(); h.siteErr != nil && !h.inUse {
			return h.siteErr
		}
		return nil
	})
	return h.site.String(), err
}

// Stop reduces the file to the site's authorizers, until Prepare or Resume. It needs no daemon, SPIRE
// or API server. It reports whether the host denied until now.
func Stop(root layout.Root) (stopped bool, err error) {
	if !Prepared(root) && !root.Has(layout.AuthorizationFile) {
		return false, nil
	}
	_, err = update(root, func(h *host) error {
		stopped, h.Stopped = !h.Stopped, true
		h.followSite()
		return nil
	})
	return stopped && err == nil, err
}

// Resume undoes Stop, with the list that the host had. A revoked machine may have connected meanwhile.
func Resume(root layout.Root) error {
	_, err := update(root, func(h *host) error {
		h.Stopped, h.Written = false, uptimeMark{}
		h.followSite()
		return nil
	})
	return err
}

// Repair restores a prepared host's files, from the last good list and authorizers.
func Repair(root layout.Root) error {
	if !Prepared(root) {
		return nil
	}
	_, err := update(root, func(h *host) error {
		h.followSite()
		return nil
	})
	return err
}
