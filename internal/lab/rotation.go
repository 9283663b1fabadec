package lab

import (
	"context"
	"encoding/json"
	"errors"
	"regexp"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/status"
)

// Status returns what `spirelet status --json` says on the host, ready or not.
func (h Host) Status(ctx context.Context) (status.Status, error) {
	out, runErr := h.Run(ctx, "spirelet", "status", "--json")
	var current status.Status
	if err := json.Unmarshal([]byte(out), &current); err != nil {
		return current, errors.Join(runErr, err)
	}
	if current.Ready != (runErr == nil) {
		return current, errors.Join(errors.New("the exit status of `spirelet status` contradicts its output"), runErr)
	}
	return current, nil
}

// Install is the daemon's record of a credential that it installed.
type Install struct {
	Time   time.Time
	Role   identity.Role
	Serial string
	// Keys is the hash to which the attestation for it was bound.
	Keys string
}

// Installs returns the credentials that the host installed since a time, oldest first.
func (h Host) Installs(ctx context.Context, since time.Time) ([]Install, error) {
	lines, err := h.JournalLines(ctx, layout.DaemonUnit, since, `msg="credential installed"`)
	var installs []Install
	for _, line := range lines {
		fields := logFields(line)
		at, err := time.Parse(time.RFC3339, fields["time"])
		if err != nil {
			return nil, err
		}
		installs = append(installs, Install{at, identity.Role(fields["role"]), fields["serial"], fields["keys"]})
	}
	return installs, err
}

// VerifiedKeys returns the key hashes of the host's rotation checks that the
// servers that run, by their own audit logs, have granted since a time.
func (h Host) VerifiedKeys(ctx context.Context, since time.Time) (map[string]bool, error) {
	lines, err := ControlPlane.JournalLines(ctx, layout.ServerUnit, since, "msg=attestation ")
	if err == nil && SecondServer.Running() {
		var more []string
		more, err = SecondServer.JournalLines(ctx, layout.ServerUnit, since, "msg=attestation ")
		lines = append(lines, more...)
	}
	name, verified := h.NodeName(), map[string]bool{}
	for _, line := range lines {
		if fields := logFields(line); fields["node"] == name && fields["result"] == "granted" && fields["keys"] != "" {
			verified[fields["keys"]] = true
		}
	}
	return verified, err
}

var logField = regexp.MustCompile(`(\w+)=(?:"((?:[^"\\]|\\.)*)"|(\S*))`)

func logFields(line string) map[string]string {
	fields := map[string]string{}
	for _, match := range logField.FindAllStringSubmatch(line, -1) {
		fields[match[1]] = match[2] + match[3]
	}
	return fields
}
