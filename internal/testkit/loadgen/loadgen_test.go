package loadgen

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestARealServerGrantsTheNodesAndRefusesWrongKeys(t *testing.T) {
	server := spiretest.Start(t)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	nodes, err := Enroll(ctx, server.Host, 8)
	if err != nil {
		t.Fatal(err)
	}
	back, powerOff, err := PowerOn(ctx, nodes, 0)
	powerOff()
	if err != nil || len(back.Failures) > 0 || back.Attempts < 2*len(nodes) {
		t.Fatalf("got %+v, %v", back, err)
	}
	spiretest.Eventually(t, "an audit line for each attempt, with the event log read", func() bool {
		log := server.Log()
		return strings.Count(log, "result=granted") == back.Attempts && strings.Count(strings.ToLower(log), "secureboot=on") == back.Attempts
	})

	unenrolled, err := newNode(nodes[0].server, len(nodes))
	if err != nil {
		t.Fatal(err)
	}
	nodes[0].tpm.ek, nodes[1].tpm.ak = unenrolled.tpm.ek, unenrolled.tpm.ak
	for node, code := range map[*Node]string{nodes[0]: wire.CodeBadProof, nodes[1]: wire.CodeBadProof, unenrolled: wire.CodeNotEnrolled} {
		_, _, err := node.Attest(ctx, attest.Agent)
		if refusal, ok := errors.AsType[*attest.Refusal](err); !ok || refusal.Code != code {
			t.Errorf("%s got %v, want %s", node.name, err, code)
		}
	}
}
