package main

import (
	"slices"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/lab"
)

// record is all that a run saw. The checks are functions of it alone.
type record struct {
	began, ended time.Time
	roots        *x509bundle.Bundle
	outages      []outage
	recoveries   []recovery
	verdicts     []verdict
	// sightings has each content of each credential file, in order.
	sightings []sighting
	reads     int
	requests  []request
	processes []processSample
	hosts     []hostSample

	// These come from the journals and the cluster, at the end.
	installs     map[lab.Host][]lab.Install
	granted      map[lab.Host]map[string]bool
	notReady     map[lab.Host][]logLine
	unauthorized []logLine
	csrs         []string
}

// outage is a fault as it happened. ended is zero while it lasts.
type outage struct {
	fault
	began, ended time.Time
}

// recovery is the wait for a node after an outage. One that another outage overtook is not recorded.
type recovery struct {
	outage
	node lab.Host
	took time.Duration
	err  error
}

// verdict is what `spirelet status` said once a node's kubelet or kube-proxy had not worked for a minute.
type verdict struct {
	outage
	ready bool
	err   error
}

type sighting struct {
	at      time.Time
	node    lab.Host
	role    identity.Role
	content []byte
	err     error
}

type request struct {
	began, ended time.Time
	node         lab.Host
	err          error
}

type processSample struct {
	at      time.Time
	host    lab.Host
	program program
	pid     int
	usage
}

type hostSample struct {
	at                           time.Time
	host                         lab.Host
	files                        []string
	loadedHandles, storedHandles []string
}

type logLine struct {
	at   time.Time
	text string
}

// touches reports whether the outage, or a time after it, overlaps from..to on a host.
func (o outage) touches(host lab.Host, from, to time.Time, after time.Duration) bool {
	return o.hits(host) && !to.Before(o.began) && (o.ended.IsZero() || !from.After(o.ended.Add(after)))
}

// disturbed reports whether any outage was on, or had ended less than after before.
func (r *record) disturbed(host lab.Host, from, to time.Time, after time.Duration) bool {
	return slices.ContainsFunc(r.outages, func(o outage) bool { return o.touches(host, from, to, after) })
}

// mayLackFiles reports whether a fault has just deleted a node's files, or a new daemon may hide one until the TPM answers.
func (r *record) mayLackFiles(node lab.Host, at time.Time) bool {
	return slices.ContainsFunc(r.outages, func(o outage) bool {
		return o.host == node && (o.kind == deleteState || o.kind == deleteRun || o.kind == powerCut) && o.touches(node, at, at, tolerance)
	})
}

// excused reports whether a node was allowed to be out of work. A busy machine
// can stretch a short fault into a severe one.
func (r *record) excused(node lab.Host, from, to time.Time) bool {
	return slices.ContainsFunc(r.outages, func(o outage) bool {
		return (o.severe() || o.ended.Sub(o.began) >= tolerance) && o.touches(node, from, to, recoveryBound)
	})
}
