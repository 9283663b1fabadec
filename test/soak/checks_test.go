package main

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// story is the record of a run in which nothing went wrong, for a test to spoil.
type story struct {
	record
	t    *testing.T
	ca   *svidtest.CA
	node lab.Host
	now  time.Time
}

func newStory(t *testing.T) *story {
	s := &story{t: t, ca: svidtest.NewCA(t), node: nodes[0], now: time.Now().Add(time.Minute)}
	s.record = record{
		began: time.Now(), ended: time.Now().Add(deckTime), roots: s.ca.Bundle(),
		installs: map[lab.Host][]lab.Install{}, granted: map[lab.Host]map[string]bool{s.node: {}}, notReady: map[lab.Host][]logLine{},
	}
	s.install(s.client())
	for at := s.began; at.Before(s.ended); at = at.Add(time.Minute) {
		for pid, p := range programs {
			s.processes = append(s.processes, processSample{at, s.node, p, pid, usage{10_000, 20, 10}})
		}
		for _, host := range append([]lab.Host{server}, nodes...) {
			s.hosts = append(s.hosts, hostSample{at: at, host: host, files: []string{"/a"}, storedHandles: []string{"0x81010001"}})
		}
	}
	return s
}

func (s *story) client(edits ...func(*x509.Certificate)) *workload.Credential {
	return s.ca.Node(s.node.String(), identity.KubeletClient, time.Hour, edits...)
}

func (s *story) see(content []byte, err error) {
	s.sightings = append(s.sightings, sighting{s.now, s.node, identity.KubeletClient, content, err})
}

// install does all that the daemon and the server do for a credential, and returns the daemon's line.
func (s *story) install(c *workload.Credential) *lab.Install {
	keys, err := attest.KeysHash(c.Leaf().PublicKey)
	if err != nil {
		s.t.Fatal(err)
	}
	s.see(c.PEM(), nil)
	s.granted[s.node][keys] = true
	s.installs[s.node] = append(s.installs[s.node], lab.Install{Time: s.now, Role: identity.KubeletClient, Serial: c.Leaf().SerialNumber.Text(16), Keys: keys})
	return &s.installs[s.node][len(s.installs[s.node])-1]
}

// suffer adds an outage that ended some time before now.
func (s *story) suffer(host lab.Host, k kind, length, ago time.Duration) {
	s.outages = append(s.outages, outage{fault{kind: k, host: host, length: length}, s.now.Add(-ago - length), s.now.Add(-ago)})
}

func (s *story) failRequest() {
	s.requests = append(s.requests, request{s.now, s.now, s.node, errors.New("401")})
}

func (s *story) refuse(c *workload.Credential) {
	s.unauthorized = append(s.unauthorized, logLine{s.now, fmt.Sprintf("verifying certificate SN=%d, SKID=", c.Leaf().SerialNumber)})
}

func (s *story) goNotReady() { s.notReady[s.node] = []logLine{{s.now, "Ready=Unknown"}} }

func (s *story) grow(each usage) {
	for i := range s.processes {
		p, minutes := &s.processes[i], i/len(programs)
		p.usage = usage{p.kilobytes + minutes*each.kilobytes, p.goroutines + minutes*each.goroutines, p.descriptors + minutes*each.descriptors}
	}
}

func (s *story) fromHalfTime(edit func(*hostSample)) {
	for i := len(s.hosts) / 2; i < len(s.hosts); i++ {
		edit(&s.hosts[i])
	}
}

func TestEachCheckCatchesItsViolations(t *testing.T) {
	const keyHeader = "-----BEGIN PRIVATE"
	for name, c := range map[string]struct {
		check func(*record) []string
		spoil func(*story)
	}{
		"a missing file": {wholeFiles, func(s *story) { s.see(nil, fs.ErrNotExist) }},
		"half a file":    {wholeFiles, func(s *story) { s.see(s.client().PEM()[:900], nil) }},
		"another's key": {wholeFiles, func(s *story) {
			chain, _, _ := bytes.Cut(s.client().PEM(), []byte(keyHeader))
			_, key, _ := bytes.Cut(s.client().PEM(), []byte(keyHeader))
			s.see(slices.Concat(chain, []byte(keyHeader), key), nil)
		}},
		"another node's file": {wholeFiles, func(s *story) { s.install(s.ca.Node("node2", identity.KubeletClient, time.Hour)) }},
		"another role's file": {wholeFiles, func(s *story) { s.install(s.ca.Node("node1", identity.KubeProxy, time.Hour)) }},
		"a wrong subject":     {wholeFiles, func(s *story) { s.install(s.client(func(c *x509.Certificate) { c.Subject.Organization = nil })) }},

		"an expired replacement": {noBrokenReplacement, func(s *story) { s.install(s.ca.Node("node1", identity.KubeletClient, time.Second)) }},
		"a foreign replacement":  {noBrokenReplacement, func(s *story) { s.install(svidtest.NewCA(s.t).Node("node1", identity.KubeletClient, time.Hour)) }},

		"a file that was not logged": {attestedInstalls, func(s *story) { s.see(s.client().PEM(), nil) }},
		"no grant":                   {attestedInstalls, func(s *story) { delete(s.granted[s.node], s.install(s.client()).Keys) }},
		"a grant used again":         {attestedInstalls, func(s *story) { s.install(s.client()).Keys = s.installs[s.node][0].Keys }},

		"a failed request in a calm":        {noFailedRequest, (*story).failRequest},
		"a failed request in a short fault": {noFailedRequest, func(s *story) { s.suffer(server, killServer, longestShort, 0); s.failRequest() }},
		"a failed request beside a fault":   {noFailedRequest, func(s *story) { s.suffer(elder, stallTPM, longestLong, 0); s.failRequest() }},
		"a failed request after the bound":  {noFailedRequest, func(s *story) { s.suffer(s.node, stallTPM, longestLong, 2*recoveryBound); s.failRequest() }},
		"a 401 for the kubelet":             {noFailedRequest, func(s *story) { c := s.client(); s.install(c); s.refuse(c) }},
		"a 401 for nobody we know":          {noFailedRequest, func(s *story) { s.refuse(s.client()) }},
		"NotReady in a short fault":         {staysReady, func(s *story) { s.suffer(s.node, cutAPI, longestShort, 0); s.goNotReady() }},
		"no recovery":                       {recovers, func(s *story) { s.recoveries = []recovery{{node: s.node, err: io.EOF}} }},
		"ready without a kubelet":           {readyMeansWorking, func(s *story) { s.verdicts = []verdict{{ready: true}} }},
		"a CSR":                             {noCSR, func(s *story) { s.csrs = []string{"csr-1"} }},

		"a temporary file": {noFilesPileUp, func(s *story) { s.fromHalfTime(func(h *hostSample) { h.files = []string{"/a", "/.a123"} }) }},
		"many files": {noFilesPileUp, func(s *story) {
			s.fromHalfTime(func(h *hostSample) { h.files = []string{"/a", "/b", "/c", "/d", "/e"} })
		}},
		"no samples":          {noFilesPileUp, func(s *story) { s.hosts = nil }},
		"a loaded handle":     {flatHandles, func(s *story) { s.fromHalfTime(func(h *hostSample) { h.loadedHandles = []string{"0x80000000"} }) }},
		"an evicted handle":   {flatHandles, func(s *story) { s.fromHalfTime(func(h *hostSample) { h.storedHandles = nil }) }},
		"growing memory":      {flatUsage, func(s *story) { s.grow(usage{kilobytes: 300}) }},
		"growing goroutines":  {flatUsage, func(s *story) { s.grow(usage{goroutines: 1}) }},
		"growing descriptors": {flatUsage, func(s *story) { s.grow(usage{descriptors: 1}) }},
		"no long life":        {flatUsage, func(s *story) { s.processes = s.processes[:len(programs)] }},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStory(t)
			c.spoil(s)
			if len(c.check(&s.record)) == 0 || report(io.Discard, &s.record) {
				t.Error("it went unnoticed")
			}
		})
	}
}

func TestWhatTheGuaranteesAllowPasses(t *testing.T) {
	for name, happen := range map[string]func(*story){
		"a rotation": func(s *story) { s.install(s.client()) },
		"a node out of work in a long fault": func(s *story) {
			c := s.client()
			s.install(c)
			s.suffer(s.node, stallTPM, longestLong, recoveryBound/2)
			s.failRequest()
			s.refuse(c)
			s.goNotReady()
		},
		"a request into a partition":   func(s *story) { s.suffer(s.node, cutAPI, longestShort, 0); s.failRequest() },
		"a kill before the log's line": func(s *story) { s.see(s.client().PEM(), nil); s.suffer(s.node, killDaemon, 0, 0) },
		"a write under way":            func(s *story) { s.hosts[len(s.hosts)-1].files = []string{"/a", "/.a123"} },
		"an attestation under way":     func(s *story) { s.processes[len(s.processes)-1].usage = usage{30_000, 60, 30} },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStory(t)
			happen(s)
			var out bytes.Buffer
			if !report(&out, &s.record) {
				t.Error(&out)
			}
		})
	}
}
