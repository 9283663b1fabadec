package server

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/registry"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// paste runs the commands that a hint ends in, and gives each question this answer.
func paste(server *spiretest.Server, hint, answer string) (output string, err error) {
	_, line, found := strings.Cut(hint, "run: ")
	if !found {
		return "", fmt.Errorf("%q has no command", hint)
	}
	for command := range strings.SplitSeq(line, "; ") {
		cmd := server.Command(words(strings.TrimPrefix(command, "spirelet-server "))...)
		text, err := runAtTerminal(cmd, answer+"\n")
		if output += string(text); err != nil {
			return output, fmt.Errorf("%s: %w\n%s", command, err, text)
		}
	}
	return output, nil
}

func mustPaste(t *testing.T, server *spiretest.Server, hint string) string {
	t.Helper()
	output, err := paste(server, hint, "y")
	must(t, err)
	return output
}

func TestThePrintedEnrollLineWorksAfterANewMotherboard(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	for _, c := range []struct {
		name, hostname, enrolledAt, was string
		is                              []string
		granted, kept                   string
	}{
		{"fixed", "host-a", "10.0.0.1", "10.0.0.1", []string{"10.0.0.1"}, "[10.0.0.1]", "10.0.0.1"},
		{"second-interface", "renamed", "10.0.0.2", "10.0.0.2", []string{"192.168.0.2", "10.0.0.2"}, "[10.0.0.2]", "10.0.0.2"},
		{"new-lease", "Host-C", "10.1.0.0/24", "10.1.0.3", []string{"10.1.0.4"}, "[10.1.0.4]", "10.1.0.0/24"},
		{"same", "same", "10.0.0.5", "10.0.0.5", []string{"10.0.0.6"}, "[10.0.0.6]", "10.0.0.6"},
	} {
		old, replacement := enrolled(t, server, c.name, c.enrolledAt), newMachine(t, server)
		if replacement.request.Hostname = c.hostname; c.hostname != "renamed" {
			old.request.Hostname = c.hostname
		}
		old.claim(c.was)
		replacement.claim(c.is...)
		before := old.granted()
		refusal := replacement.refused(wire.CodeNotEnrolled)
		if c.name != c.hostname && strings.Contains(refusal.Error()+refusal.Hint, c.name) {
			t.Errorf("the refusal shows the node's name: %+v", refusal)
		}
		spiretest.Eventually(t, "the new TPM to be pending", func() bool { return strings.Contains(server.Must("nodes", "--pending"), replacement.ek) })

		contains(t, mustPaste(t, server, refusal.Hint), "The node "+c.name, "last attested", "enrolled "+c.name)
		if got := replacement.granted(); got.Node != c.name || fmt.Sprint(got.Addresses) != c.granted || !before.evicted() {
			t.Errorf("%s: the new TPM got %s %v, or the old agent was not evicted", c.name, got.Node, got.Addresses)
		}
		if got := awaitState(t, server, c.name, fleet.Attested).Addresses; fmt.Sprint(got) != "["+c.kept+"]" {
			t.Errorf("%s is enrolled at %v", c.name, got)
		}
	}
}

func TestAPastedEnrollLineTakesNoNodesNameUnasked(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	node, other := enrolled(t, server, "cp1", "10.0.0.1"), newMachine(t, server)
	other.claim("10.0.0.1")
	line, before := other.refused(wire.CodeNotEnrolled).Hint, readPolicy(t, server)
	var output string
	for _, answer := range []string{"n", ""} {
		var err error
		if output, err = paste(server, line, answer); err == nil || readPolicy(t, server) != before {
			t.Fatalf("the answer %q enrolled it:\n%s", answer, output)
		}
	}
	node.granted()

	// The error has the line for a script, which asks nothing.
	_, err := paste(server, strings.TrimSpace(output), "")
	must(t, err)
	if got := other.granted().Node; got != "cp1" {
		t.Errorf("it is %s", got)
	}

	// A new machine is enrolled with no question.
	newcomer := newMachine(t, server)
	newcomer.request.Hostname = "n2"
	newcomer.claim("10.0.0.2")
	_, err = paste(server, newcomer.refused(wire.CodeNotEnrolled).Hint, "")
	must(t, err)
	newcomer.granted()
}

func TestTheCommandOfEachRefusalAdmitsTheMachine(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)

	moved := enrolled(t, server, "moved", "10.1.0.0/24")
	renamed := enrolled(t, server, "before", "10.0.0.1")
	moved.claim("10.0.0.1", "10.2.0.7") // the first is another node's
	mustPaste(t, server, moved.refused(wire.CodeNoAddress).Hint)
	moved.granted()
	contains(t, readPolicy(t, server), "10.1.0.0/24", "10.2.0.7")

	writePolicy(t, server, strings.Replace(readPolicy(t, server), "name: before", "name: after", 1))
	mustPaste(t, server, renamed.refused(wire.CodeNameTaken).Hint)
	renamed.granted()

	successor := newMachine(t, server)
	writePolicy(t, server, strings.Replace(readPolicy(t, server), renamed.ek, successor.ek, 1))
	mustPaste(t, server, successor.refused(wire.CodeNameTaken).Hint)
	successor.granted()

	// Two revoked machines had this name.
	for _, m := range []*machine{renamed, successor} {
		machine := identity.Machine{Kind: "tpm", ID: strings.TrimPrefix(m.ek, "sha256:")}
		must(t, server.Registry.PutTombstone(t.Context(), registry.Tombstone{Machine: machine, Node: "after", Time: time.Now()}))
	}
	mustPaste(t, server, successor.refused(wire.CodeRevoked).Hint)
	successor.granted()
	renamed.refused(wire.CodeRevoked)
}

func TestSecureBootOffWithNoEventLogNamesPCR7AndNoWeakerCheck(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	m := newBootingMachine(t, server, "n1", "10.0.0.1")
	m.boot(firstBoot)
	m.granted()
	m.awaitBoot(firstBoot)
	server.Must(words("policy learn-boot rack --from n1 --require-secure-boot --yes")...)
	server.Must(words("policy learn-boot values --from n1 --yes")...)
	server.Must(words("enroll n1 --replace --boot-profile rack")...)

	m.sendLog(nil)
	if refusal := m.refused(wire.CodeBootProfile); !strings.HasPrefix(refusal.Hint, "check that the kernel has the firmware's event log") {
		t.Errorf("with only the log missing: %+v", refusal)
	}

	m.boot(insecureBoot)
	m.sendLog(nil)
	refusal := m.refused(wire.CodeBootProfile)
	contains(t, refusal.Message, "no event log", "PCR 7 has changed to "+pcr7(insecureBoot))
	if !strings.HasPrefix(refusal.Hint, "Secure Boot is most likely off: turn on") || strings.Contains(refusal.Hint, "requireSecureBoot") || strings.Contains(refusal.Hint, "accept-boot") {
		t.Errorf("the hint is %q", refusal.Hint)
	}

	server.Must(words("enroll n1 --replace --boot-profile values")...)
	hint := m.refused(wire.CodeBootProfile).Hint
	first, _, _ := strings.Cut(hint, ". ")
	contains(t, first, "PCR 7", "turn on Secure Boot")
	mustPaste(t, server, hint)
	m.granted()
}
