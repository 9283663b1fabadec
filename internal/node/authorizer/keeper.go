package authorizer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/protocol/denylist"
	"github.com/spirelet/spirelet/internal/protocol/signed"
)

const (
	// A poll, unlike a watch, cannot stall unseen.
	pollEvery = 2 * time.Second
	// idleEvery is how often a worker looks whether it has been prepared. It sends no request.
	idleEvery = 5 * time.Second
	// trialTime is how long the API server has to load an edit of the site's authorizers.
	trialTime = 10 * time.Second
)

// Keeper follows the deny list and the site's authorizers, and keeps this host's files up to date.
// Offer, Revocation, List and Warnings may be called while Run runs.
type Keeper struct {
	Root layout.Root
	Log  *slog.Logger
	// Roots returns the SPIRE roots, under which a list must be signed.
	Roots func() *x509bundle.Bundle
	// Connect returns a client of the cluster's endpoint, with the kubelet's certificate.
	Connect func() (*kubeapi.Client, string, error)

	granted atomic.Pointer[string]
	shown   atomic.Pointer[view]

	// host is the last reading of the files, and stamp tells whether they have changed since.
	host     *host
	stamp    string
	writeErr error
	// next is a verified list that has yet to be stored, and accepted the last one.
	next     *denylist.List
	accepted struct {
		text   string
		serial uint64
		expiry time.Time
	}
	// stale is why the cluster's list is not followed, and notLoaded how long the API server has had another file.
	stale, notLoaded timedError
	// loaded is the probe group of the last file that the API server was seen to have.
	loaded string
	// trial is an edit that is in the file but not in the record, so that a crash undoes it. refused is one that failed.
	trial, refused chain
}

// Offer passes on the signed list from a grant. That is how the list reaches a host whose certificates no API server
// accepts.
func (k *Keeper) Offer(text string) {
	if text != "" {
		k.granted.Store(&text)
	}
}

// Run works until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	for running := true; running; {
		wait := pollEvery
		if k.Round(ctx, time.Now()); k.host == nil {
			wait = idleEvery
		}
		running = retry.Sleep(ctx, wait)
	}
	if k.trial != nil {
		k.endTrial()
	}
}

// Round is one step of Run.
func (k *Keeper) Round(ctx context.Context, now time.Time) {
	defer k.show(now)
	if k.keep(); k.host == nil || k.host.Stopped {
		k.stale, k.notLoaded, k.trial = timedError{}, timedError{}, nil
		return
	}
	if text := k.granted.Swap(nil); text != nil {
		if err := k.receive(*text, now); err != nil {
			k.Log.Warn("the grant's deny list was not taken", "error", err)
		}
		k.keep()
	}
	text, err := k.fetch(ctx)
	if err == nil {
		if err = k.receive(text, now); err != nil && k.stale.err == nil {
			k.Log.Warn("the cluster's deny list was not taken", "error", err)
		}
	}
	k.stale.set(err, now)
	if k.keep(); k.host != nil && k.writeErr == nil {
		k.confirm(ctx, now)
	}
}

// receive verifies a list, for the next keep to store.
func (k *Keeper) receive(text string, now time.Time) error {
	if k.host == nil || text == k.accepted.text && k.accepted.serial == k.host.List.Serial && now.Before(k.accepted.expiry) {
		return nil
	}
	list, expiry, err := signed.Verify[denylist.List](text, k.Roots(), now)
	if err != nil {
		return err
	}
	if held := k.host.List.Serial; list.Serial < held {
		return fmt.Errorf("it has the serial %d, and this host has had %d", list.Serial, held)
	}
	k.next, k.trial = &list, nil // an edit that does not load must not hold back a denial
	k.accepted.text, k.accepted.serial, k.accepted.expiry = text, list.Serial, expiry
	return nil
}

// keep writes the files, if anything that they are made from has changed.
func (k *Keeper) keep(edits ...func(*host)) {
	if !Prepared(k.Root) {
		k.host, k.next, k.writeErr = nil, nil, nil
		return
	}
	stamp := k.stampFiles()
	if k.host != nil && stamp == k.stamp && k.next == nil && len(edits) == 0 && k.writeErr == nil && k.host.siteErr == nil {
		return
	}
	h, err := update(k.Root, func(h *host) error {
		h.take(k.next)
		h.followSite()
		for _, edit := range edits {
			edit(h)
		}
		if k.trial != nil && !h.Stopped {
			h.site = k.trial
		}
		return nil
	})
	if errors.Is(err, h.siteErr) { // it has its own warning
		err = nil
	}
	for _, path := range h.changed {
		k.Log.Info("file written", "path", path, "denyList", h.List.Serial)
	}
	// The stamp is from before the write, so no change is missed. That costs one more reading.
	if k.host, k.stamp, k.writeErr = h, stamp, err; err == nil {
		k.next = nil
	}
}

func (k *Keeper) stampFiles() string {
	var stamps []int64
	for _, path := range []string{
		layout.AuthorizationFile, layout.DenyKubeconfig, layout.SiteAuthorizersFile,
		layout.AuthorizerRecordFile, layout.AuthorizerSpareFile, layout.APIServerManifest,
	} {
		var stat syscall.Stat_t
		_ = syscall.Stat(k.Root.Path(path), &stat) // a missing file has zeros
		stamps = append(stamps, int64(stat.Ino), stat.Size, stat.Ctim.Nano())
	}
	if _, err := os.Stat(k.Root.Path(layout.APIServerManifest)); err != nil {
		stamps = append(stamps, time.Now().Truncate(10*time.Second).Unix()) // an API server in a unit has no manifest to watch, so look at its flags every 10 s
	}
	return fmt.Sprint(stamps)
}

// confirm asks the host's API server whether it has loaded the file, and tries an edit of the site's authorizers on it.
func (k *Keeper) confirm(ctx context.Context, now time.Time) {
	h := k.host
	untried := h.edit != nil && !h.edit.equal(k.refused)
	if !h.inUse || h.fileGroup == "" || k.loaded == h.fileGroup && !untried && k.trial == nil {
		k.notLoaded = timedError{}
		return
	}
	loaded, err := k.probe(ctx, h.fileGroup)
	if loaded {
		k.loaded = h.fileGroup
	}
	if loaded || err != nil { // package health reports an API server that does not answer
		k.notLoaded = timedError{}
	} else {
		k.notLoaded.set(errors.New("this host's API server has not loaded "+layout.AuthorizationFile), now)
	}
	switch tried := k.trial; {
	case tried == nil && loaded && untried:
		k.trial = h.edit
		k.keep(func(*host) {})
	case tried == nil:
	case loaded:
		k.Log.Info("the API server has loaded the site's new authorizers", "authorizers", tried.String())
		k.trial = nil
		k.keep(func(h *host) { h.accept(tried) })
	case err != nil || k.notLoaded.over(trialTime, now):
		k.refused = tried
		k.endTrial()
	}
}

func (k *Keeper) endTrial() {
	k.trial, k.notLoaded = nil, timedError{}
	k.keep(func(*host) {})
}

// Revocation returns the latest revocation in the file. The API server is restarted for it, to close the revoked
// machine's connections.
func (k *Keeper) Revocation() controlplane.Revocation {
	v := k.view()
	if v.written.CloseFrom == 0 {
		return controlplane.Revocation{}
	}
	at, err := v.written.at(k.Root)
	if err != nil {
		return controlplane.Revocation{}
	}
	return controlplane.Revocation{CloseFrom: v.written.CloseFrom, Written: at, Loaded: v.loaded}
}

// timedError is an error, and the time since which there has been one without a break.
type timedError struct {
	err   error
	since time.Time
}

func (l *timedError) set(err error, now time.Time) {
	if l.err == nil {
		l.since = now
	}
	l.err = err
}

func (l timedError) over(d time.Duration, now time.Time) bool {
	return l.err != nil && now.Sub(l.since) >= d
}
