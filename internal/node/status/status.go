// Package status judges a node's health: from the lifetime left on disk and
// the daemon's last check, never from a connection being open.
package status

import (
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
)

// The codes of problems. A refusal by the server keeps the server's code.
const (
	CodeNotJoined          = "not-joined"
	CodeDaemonDown         = "daemon-down"
	CodeCredentialMissing  = "credential-missing"
	CodeCredentialExpired  = "credential-expired"
	CodeCredentialExpiring = "credential-expiring"
	CodeRenewalOverdue     = "renewal-overdue"
	CodeAttestationFailed  = "attestation-failed"
	CodeAttestationPending = "attestation-pending"
	CodeNameChanged        = "name-changed"
	CodeInvalidSVID        = "invalid-svid"
	CodeAPIRefused         = "api-refused"
	CodeAPIUnreachable     = "api-unreachable"
	CodeWriteFailed        = "write-failed"
	CodeAgentUnavailable   = "agent-unavailable"
	CodeClusterUnconfirmed = "cluster-unconfirmed"
	CodeFileMode           = "file-mode"
	CodeIdentityFailed     = "identity-failed"
	CodeIdentityWithdrawn  = "identity-withdrawn"
	CodeOutputInvalid      = "output-invalid"
	CodeOutputFailed       = "output-failed"
	CodeReloadFailed       = "reload-failed"
	CodeKubeletStale       = "kubelet-stale"
	CodeRestartPending     = "restart-pending"
	CodeUnknownCA          = "unknown-ca"
)

// Status is the output of `spirelet status --json`.
type Status struct {
	Ready bool   `json:"ready"`
	Node  string `json:"node"`
	// Attestations counts the rotation checks that the daemon's process passed.
	Attestations    int          `json:"attestations"`
	LastAttestation time.Time    `json:"lastAttestation,omitzero"`
	Credentials     []Credential `json:"credentials"`
	Outputs         []Output     `json:"outputs"`
	// Problems make the node not ready; warnings do not.
	Problems []Problem `json:"problems"`
	Warnings []Problem `json:"warnings"`
}

// Credential is a file on disk. An unusable one has no serial and no times.
type Credential struct {
	Name      identity.Role `json:"name"`
	Path      string        `json:"path"`
	Serial    string        `json:"serial"`
	NotBefore time.Time     `json:"notBefore,omitzero"`
	NotAfter  time.Time     `json:"notAfter,omitzero"`
	// Rotations counts the certificates that the daemon's process installed here.
	Rotations int `json:"rotations"`
}

// Problem is something wrong, and what to do about it.
type Problem struct {
	Code    string `json:"code"`
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
}

// FromError makes a problem of err, with its hint or else the given remedy.
func FromError(code string, err error, remedy string) Problem {
	if own := hint.Of(err); own != "" {
		remedy = own
	}
	return Problem{code, err.Error(), remedy}
}

// Err returns the problem as an error with a hint.
func (p Problem) Err() error {
	return hint.Wrap(fmt.Errorf("%s (%s)", p.Message, p.Code), "%s", p.Remedy)
}

// Report is what only the daemon knows.
type Report struct {
	State state.State
	// Current is set while every credential that the node needs is the one that SPIRE offers.
	Current            bool
	Attestations       int
	LastAttestation    time.Time
	Rotations          map[identity.Role]int
	Problems, Warnings []Problem
}

const seeLogs = "see the other problems here, and `journalctl -u " + layout.AgentUnit + " -u " + layout.DaemonUnit + "`"

// Assess reads the credentials on disk, and joins them with the report.
func Assess(root layout.Root, report Report, now time.Time) Status {
	status := Status{
		Node:            report.State.Node,
		Attestations:    report.Attestations,
		LastAttestation: report.LastAttestation,
		Outputs:         []Output{},
		Problems:        append([]Problem{}, report.Problems...),
		Warnings:        append([]Problem{}, report.Warnings...),
	}
	for _, role := range append(report.State.Needed(), report.State.Named()...) {
		entry := Credential{Name: role, Path: root.Path(layout.CredentialFile(role)), Rotations: report.Rotations[role]}
		if credential, err := sink.Read(root, role); err != nil {
			status.add(role, missing(role, err))
		} else {
			leaf := credential.Leaf()
			entry.Serial, entry.NotBefore, entry.NotAfter = leaf.SerialNumber.Text(16), leaf.NotBefore, leaf.NotAfter
			status.judge(entry, report.State, now)
		}
		status.Credentials = append(status.Credentials, entry)
	}
	status.Ready = len(status.Problems) == 0
	return status
}

// add records a credential's problem. The node is ready without its named identities.
func (s *Status) add(role identity.Role, problem Problem) {
	if role.IsBuiltIn() {
		s.Problems = append(s.Problems, problem)
	} else {
		s.Warnings = append(s.Warnings, problem)
	}
}

func missing(role identity.Role, err error) Problem {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, sink.ErrPlaceholder) {
		return Problem{CodeCredentialMissing, fmt.Sprintf("there is no %s certificate yet", role), seeLogs}
	}
	return Problem{CodeCredentialMissing, err.Error(), seeLogs}
}

func (s *Status) judge(c Credential, granted state.State, now time.Time) {
	whole, left := c.NotAfter.Sub(c.NotBefore), c.NotAfter.Sub(now)
	late := fmt.Sprintf("the %s certificate was not renewed in time, and expires in %s", c.Name, left.Round(time.Second))
	switch {
	case left <= 0:
		message := fmt.Sprintf("the %s certificate expired %s ago", c.Name, (-left).Round(time.Second))
		s.add(c.Name, Problem{CodeCredentialExpired, message, seeLogs})
	case left < lifetime.Critical(whole):
		s.add(c.Name, Problem{CodeCredentialExpiring, late, seeLogs})
	case left < lifetime.Overdue(whole, granted.AvailabilityTarget()):
		s.Warnings = append(s.Warnings, Problem{CodeRenewalOverdue, late, seeLogs})
	}
}
