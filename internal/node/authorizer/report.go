package authorizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
)

const (
	// staleAfter is longer than the sync takes to put the list back, and than most restarts of a lone API server.
	staleAfter = time.Minute
	// loadTime covers an API server that has missed the file's event. It also reads the file once a minute.
	loadTime = 75 * time.Second
)

// view is what other goroutines see of a Keeper.
type view struct {
	prepared, loaded bool
	list             denylist.List
	written          uptimeMark
	warnings         []status.Problem
}

func (k *Keeper) view() view {
	if v := k.shown.Load(); v != nil {
		return *v
	}
	return view{}
}

// List returns the list in the file. It reports false on a worker.
func (k *Keeper) List() (denylist.List, bool) {
	v := k.view()
	return v.list, v.prepared
}

// Warnings says what keeps this host's API server from denying what it should. The node itself works.
func (k *Keeper) Warnings() []status.Problem { return k.view().warnings }

func (k *Keeper) show(now time.Time) {
	h := k.host
	if h == nil {
		k.shown.Store(nil)
		return
	}
	v := &view{prepared: true, loaded: k.loaded == h.fileGroup && k.trial == nil && k.writeErr == nil, warnings: k.warnings(now)}
	if !h.Stopped {
		v.list, v.written = h.List, h.Written
	}
	for _, warning := range v.warnings {
		if !slices.ContainsFunc(k.Warnings(), func(old status.Problem) bool { return old.Code == warning.Code }) {
			k.Log.Warn("problem", "code", warning.Code, "error", warning.Message, "remedy", warning.Remedy)
		}
	}
	k.shown.Store(v)
}

func (k *Keeper) warnings(now time.Time) (warnings []status.Problem) {
	h := k.host
	warn := func(code string, applies bool, err error) {
		if applies {
			warnings = append(warnings, status.FromError(code, err))
		}
	}
	warn(status.CodeAuthorizerFailed, k.writeErr != nil, fmt.Errorf("the API server's authorization file: %w", k.writeErr))
	warn(status.CodeAuthorizerFailed, k.notLoaded.over(loadTime, now), k.notLoaded.err)
	warn(status.CodeDenialStopped, h.Stopped, errors.New("this host's API server denies no machine, since `spirelet control-plane stop-denying` or `unprepare` ran here"))
	warn(status.CodeAuthorizerUnused, !h.Stopped && !h.inUse && k.Root.Has(layout.APIServerManifest),
		errors.New("this host's API server lets a revoked machine read, because it lacks --"+configFlag+"="+layout.AuthorizationFile))
	warn(status.CodeDenyListStale, k.stale.over(staleAfter, now),
		fmt.Errorf("this host keeps the deny list %d, and cannot follow the one in the ConfigMap kube-system/%s: %w", h.List.Serial, denylist.ConfigMap, k.stale.err))
	warn(status.CodeDenyListOverflow, h.leftOut.Any(), errors.New("the deny list is too long for the API server, which does not deny "+describe(h.leftOut)))
	warn(status.CodeSiteAuthorizers, h.siteErr != nil, fmt.Errorf("the site's authorizers cannot be used: %w", h.siteErr))
	warn(status.CodeSiteAuthorizers, h.edit != nil && (h.edit.equal(k.refused) || h.Stopped || k.stale.over(staleAfter, now)),
		errors.New("the edit of "+layout.SiteAuthorizersFile+" is not in force, because the API server was not seen to load it"))
	return warnings
}

func describe(leftOut denylist.LeftOut) string {
	var parts []string
	if entries := leftOut.Entries; len(entries) > 0 {
		parts = append(parts, fmt.Sprintf("%d machines, such as %.80q (%.20s)", len(entries), entries[0].Node, entries[0].Reason))
	}
	if leftOut.Enforce {
		parts = append(parts, "what `enforce` would, since its exceptions do not fit")
	}
	if names := leftOut.Adopted; len(names) > 0 {
		parts = append(parts, fmt.Sprintf("the former certificates of %d adopted nodes", len(names)))
	}
	return strings.Join(parts, ", or ")
}
