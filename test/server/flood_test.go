package server

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	agentv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/agent/v1"
	"google.golang.org/grpc"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/pkg/attest"
)

// stalledProver is a TPM that answers only when it is told to.
type stalledProver struct {
	attest.Prover
	challenged func()
	resume     <-chan struct{}
}

func (p stalledProver) Prove(ctx context.Context, challenge json.RawMessage, binding attest.Binding) (json.RawMessage, error) {
	p.challenged()
	<-p.resume
	return p.Prover.Prove(ctx, challenge, binding)
}

// unacknowledging sends nothing after its proof.
type unacknowledging struct{ *stream }

func (s unacknowledging) Send(message []byte) error {
	if len(s.sent) == 2 {
		return nil
	}
	return s.stream.Send(message)
}

// evidenceClaiming returns m's evidence with another's EK, which anyone may know.
func (m *machine) evidenceClaiming(other *machine) json.RawMessage {
	var evidence [2]tpmwire.Evidence
	for i, of := range []*machine{m, other} {
		text, err := of.prover.Identify(m.t.Context())
		must(m.t, err)
		must(m.t, json.Unmarshal(text, &evidence[i]))
	}
	evidence[0].EK = evidence[1].EK
	text, err := json.Marshal(evidence[0])
	must(m.t, err)
	return text
}

func helloWith(t *testing.T, evidence json.RawMessage) []byte {
	text, err := json.Marshal(wire.Hello{Version: wire.Version, Kind: tpmwire.Kind, Purpose: string(attest.Agent), Evidence: evidence})
	must(t, err)
	return text
}

// flood opens that many streams, sends the messages on each, and leaves them open.
func flood(t *testing.T, conn *grpc.ClientConn, streams, atOnce int, messages ...[]byte) {
	var callers sync.WaitGroup
	for range atOnce {
		callers.Go(func() {
			for range streams / atOnce {
				call, err := agentv1.NewAgentClient(conn).AttestAgent(t.Context())
				s := &stream{call: call, csr: []byte("unread")}
				for _, message := range messages {
					if err == nil {
						_ = s.Send(message) // Recv says why
						_, err = s.Recv()
					}
				}
				if err != nil {
					t.Errorf("an unenrolled caller got no reply: %v", err)
					return
				}
			}
		})
	}
	callers.Wait()
}

// attestorPeakMB is the most memory that the attestor's process has had.
func attestorPeakMB(t *testing.T, server *spiretest.Server) int {
	lists, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", server.PID()))
	must(t, err)
	for _, list := range lists {
		children, _ := os.ReadFile(list) // a thread may have ended
		for _, pid := range words(string(children)) {
			if command, _ := os.ReadFile("/proc/" + pid + "/cmdline"); bytes.Contains(command, []byte("attestor")) {
				status, err := os.ReadFile("/proc/" + pid + "/status")
				must(t, err)
				return sum(t, `VmHWM:\s+(\d+)`, string(status)) >> 10
			}
		}
	}
	t.Fatal("SPIRE has no attestor")
	return 0
}

// sum adds up the pattern's one group.
func sum(t *testing.T, pattern, text string) (total int) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		n, err := strconv.Atoi(match[1])
		must(t, err)
		total += n
	}
	return total
}

func TestSlowNodesAttestThroughAFloodThatStaysBoundedAndAudited(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	old, fresh := enrolled(t, server, "old", "10.0.0.1"), enrolled(t, server, "fresh", "10.0.0.2")
	old.granted()
	awaitState(t, server, "old", fleet.Attested)
	unenrolled := newMachine(t, server)
	own, borrowed := helloWith(t, unenrolled.evidenceClaiming(unenrolled)), helloWith(t, unenrolled.evidenceClaiming(old))

	conn := dial(t, server)
	resume := make(chan struct{})
	var challenged, nodes sync.WaitGroup
	for _, m := range []*machine{old, fresh} {
		challenged.Add(1)
		done := sync.OnceFunc(challenged.Done)
		m.prover = stalledProver{m.prover, done, resume}
		s := openStream(t, conn)
		nodes.Go(func() {
			defer done()
			if _, err := m.attestOn(s); err != nil {
				t.Errorf("a node got: %v", err)
			}
		})
	}
	challenged.Wait()
	var probes []*stream
	for _, claimed := range []*machine{fresh, unenrolled} {
		s := openStream(t, conn)
		must(t, s.Send(helloWith(t, unenrolled.evidenceClaiming(claimed))))
		_, err := s.Recv()
		must(t, err)
		probes = append(probes, s)
	}

	huge := bytes.Repeat([]byte(" "), 3<<20)
	flood(t, conn, 1040, 16, borrowed)
	// Few at once, because a message of any size is read whole on its way to being refused.
	flood(t, conn, 48, 4, huge)
	flood(t, conn, 48, 4, own, huge)
	flood(t, conn, 528, 16, huge[:wire.MaxHello+1])
	flood(t, conn, 528, 16, own)
	// The unreserved slots, the slots reserved for the borrowed EK, the two nodes and the first probe.
	if open := sum(t, `unproven_streams (\d+)`, metrics(t, server)); open != 1024+2+2+1 {
		t.Errorf("%d streams are open", open)
	}
	var endings []string
	for _, s := range probes {
		must(t, s.Send([]byte(`{"proof":{}}`)))
		reply, err := s.Recv()
		endings = append(endings, fmt.Sprint(string(reply), err))
	}
	if endings[0] != endings[1] {
		t.Errorf("an unenrolled caller can tell an enrolled EK from another: %q", endings)
	}
	close(resume)
	nodes.Wait()
	// The huge messages alone are 288 MB.
	peak := attestorPeakMB(t, server)
	if t.Logf("the attestor took %d MB", peak); peak > 288 {
		t.Error("that is too much")
	}

	must(t, conn.Close())
	const attestations = 5 + 1040 + 2*48 + 2*528
	spiretest.Eventually(t, "one audit line for each attestation", func() bool {
		counts := metrics(t, server)
		return sum(t, `attestations_total\{.*\} (\d+)`, counts) == attestations &&
			strings.Count(server.Log(), "msg=attestation ")+sum(t, `(?m)^\w+audit_lines_lost_total (\d+)`, counts) == attestations
	})
	if granted := strings.Count(server.Log(), "result=granted"); granted != 3 {
		t.Errorf("%d grants are in the log", granted)
	}
}

func TestOnABusyServerANewNodeSendsNoLogUntilSecureBootDependsOnIt(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	plain, secure, insecure := newBootingMachine(t, server, "plain", "10.0.0.1"), newBootingMachine(t, server, "secure", "10.0.0.2"), newBootingMachine(t, server, "insecure", "10.0.0.3")
	plain.boot(firstBoot)
	secure.boot(firstBoot)
	insecure.boot(insecureBoot)
	writePolicy(t, server, readPolicy(t, server)+"bootProfiles:\n  rack: {requireSecureBoot: true}\n")
	server.Must(words("enroll secure --replace --boot-profile rack")...)
	server.Must(words("enroll insecure --replace --boot-profile rack")...)
	flood(t, dial(t, server), 256, 16, helloWith(t, plain.evidenceClaiming(secure.machine)))

	plain.granted()
	if got := plain.awaitBoot(firstBoot).Boot.SecureBoot.State; got != "" {
		t.Errorf("the log was read: Secure Boot is %s", got)
	}
	for _, m := range []bootingMachine{secure, insecure} {
		_, err := m.attest()
		contains(t, fmt.Sprint(err), wire.Busy, "event log")
	}
	secure.granted()
	insecure.refused(wire.CodeBootProfile)

	// A node has four reserved slots, and without one it would not be asked for its log.
	for i := range 5 {
		if _, err := attest.Run(t.Context(), unacknowledging{openStream(t, dial(t, server))}, secure.prover, secure.request); err != nil {
			t.Fatalf("%d grants that were never acknowledged keep their slots: %v", i, err)
		}
	}
}
