package server

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/attest"
)

// random matches the parts of a challenge that are new each time, and leaves their lengths.
var random = regexp.MustCompile(`"[A-Za-z0-9+/=]{40,}"`)

func TestClaimingAnothersEKRevealsNothingAndChangesNothing(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	node, revoked := enrolled(t, server, "n1", "10.0.0.1"), enrolled(t, server, "n2", "10.0.0.2")
	a := node.granted()
	revoked.granted()
	// Standings are stored up to a second later, which would look like a change.
	for _, name := range []string{"n1", "n2"} {
		awaitStanding(t, server, name, func(registry.Standing) bool { return true })
	}
	server.MustFail(words("revoke n2 --yes"), "kubeconfig") // all but the cluster's part
	awaitState(t, server, "n2", fleet.Revoked)
	awaitState(t, server, "n1", fleet.Attested)
	unenrolled, unknown := newMachine(t, server), newMachine(t, server)
	stored, nodes := state(t, server), listed[fleet.Node](t, server)
	agents, err := server.Registry.Agents(context.Background())
	must(t, err)

	conn := dial(t, server)
	var transcripts []string
	for _, claimed := range []*machine{unknown, node, revoked} {
		s := openStream(t, conn)
		var transcript []byte
		for _, message := range [][]byte{helloWith(t, unenrolled.evidenceClaiming(claimed)), []byte(`{"proof":{"secret":"AAAA"}}`), []byte("{}")} {
			must(t, s.Send(message))
			reply, err := s.Recv()
			transcript = fmt.Appendln(transcript, string(random.ReplaceAllFunc(reply, func(b []byte) []byte { return fmt.Append(nil, len(b)) })), err)
		}
		transcripts = append(transcripts, string(transcript))
		awaitLog(t, server, "msg=attestation", "claimed="+claimed.ek[len("sha256:"):], " node= ", " machine= ", "code="+wire.CodeBadProof)
	}
	contains(t, transcripts[0], `"nonce"`, wire.CodeBadProof, "PermissionDenied")
	if transcripts[1] != transcripts[0] || transcripts[2] != transcripts[0] {
		t.Errorf("an unknown, an enrolled and a revoked EK got:\n%s", transcripts)
	}

	// With a TPM of its own, it takes the node's name and address.
	unenrolled.request.Hostname, unenrolled.request.Purpose = "n1", attest.Rotation
	unenrolled.claim("10.0.0.1")
	taken, _ := json.Marshal(unenrolled.refused(wire.CodeNotEnrolled)) // strings always encode
	unenrolled.request.Hostname = "n9"
	unenrolled.claim("10.0.0.9")
	free, _ := json.Marshal(unenrolled.refused(wire.CodeNotEnrolled))
	if !bytes.Equal(bytes.Replace(bytes.Replace(taken, []byte(" n1 "), []byte(" n9 "), 1), []byte("10.0.0.1"), []byte("10.0.0.9"), 1), free) {
		t.Errorf("a name in use got %s, and a free one %s", taken, free)
	}
	spiretest.Eventually(t, "only the unenrolled caller's own TPM to be pending", func() bool {
		pending := listed[fleet.UnenrolledCaller](t, server, "--pending")
		return len(pending) == 1 && pending[0].EKHash == unenrolled.ek && pending[0].Hostname == "n9"
	})

	agentsNow, err := server.Registry.Agents(context.Background())
	must(t, err)
	if now := listed[fleet.Node](t, server); !reflect.DeepEqual(now[0], nodes[0]) || now[1].LastRefusal != nil {
		t.Errorf("the nodes were %+v, and are %+v", nodes, now)
	}
	if a.evicted() || !reflect.DeepEqual(agentsNow, agents) || !reflect.DeepEqual(state(t, server), stored) {
		t.Error("SPIRE's agents or entries changed")
	}
}
