package server

import (
	"crypto/x509"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	nodestate "github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/testkit/doctest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// This test shows that no change needs more than one poll, and logs the times.
func TestOneSlowPollBringsEachKindOfChange(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	m, node := enrolled(t, server, "n1", "10.0.0.1"), &site{Server: server, t: t}
	grant := m.granted().Grant
	grant.PollSeconds = 30
	must(t, nodestate.State{Grant: grant}.Save(server.Root))
	node.startNodeAgent(m)
	await := func(text string, times int) {
		t.Helper()
		began := time.Now()
		spiretest.Eventually(t, "the agent to log "+text, func() bool { return strings.Count(server.Log(), text) >= times })
		t.Logf("%q came after %v", text, time.Since(began).Round(100*time.Millisecond))
	}
	await("Creating X509-SVID", 3)
	conf, err := os.ReadFile(server.Root.Path(layout.AgentDir + "/agent.conf"))
	must(t, err)
	contains(t, string(conf), `sync_interval = "30s"`)

	// The first poll after a start is a quick one.
	writePolicy(t, server, strings.Replace(readPolicy(t, server), "serving: 7d", "serving: 6d", 1))
	server.Must("policy", "apply")
	await("Renewing X509-SVID", 1)

	cached := func() string {
		text, err := os.ReadFile(server.Root.Path(layout.AgentDir + "/data/agent-data.json"))
		must(t, err)
		return string(text)
	}
	before := cached()
	server.Must(words("root add --yes")...)
	writePolicy(t, server, strings.Replace(readPolicy(t, server), "serving: 6d", "serving: 5d", 1))
	server.Must("policy", "apply")
	await("Renewing X509-SVID", 2)
	spiretest.Eventually(t, "the agent to store the new root", func() bool { return len(cached()) > len(before)+400 })

	// There is no cluster, so the revocation is partial.
	server.MustFail(words("revoke n1 --yes"), "can no longer attest")
	await("Agent failed re-attestation", 1)
}

func TestEachServerLearnsOfEntriesAlsoAfterTheDatabaseHasLostEvents(t *testing.T) {
	a, b, db := twoServers(t)
	join := func(name, address string) {
		m := enrolled(t, a, name, address)
		writePolicy(t, b, readPolicy(t, a))
		m.at(b).granted().fetch(&x509.CertificateRequest{})
	}
	join("n1", "10.0.0.1")
	join("n2", "10.0.0.2")

	// As when a replica that was behind takes over. SPIRE asks only for events after the last that it saw.
	db.SQL("TRUNCATE registered_entries_events RESTART IDENTITY")
	join("n3", "10.0.0.3")
}

func TestTheManualBringsAnOlderConfigurationUpToDate(t *testing.T) {
	t.Parallel()
	server := spiretest.Init(t)
	path := server.Root.Path(layout.ServerConfigFile)
	shipped, err := os.ReadFile(path)
	must(t, err)
	head, rest, _ := strings.Cut(string(shipped), "  experimental {")
	block, tail, _ := strings.Cut(rest, "}\n")
	manual := doctest.Read(t, "docs/how-to/upgrade.md").Under(t, "an-older-serverconf")[0].Text
	for line := range strings.Lines(block) {
		if setting := strings.Join(words(line), " "); !strings.HasPrefix(setting, "#") {
			contains(t, strings.Join(words(manual), " "), setting)
		}
	}
	doctor := func(config string) string {
		must(t, os.WriteFile(path, []byte(config), 0o600))
		server.Start()
		defer server.Stop()
		output, _ := server.Command("doctor").CombinedOutput() // other checks may fail here
		return strings.Join(words(string(output)), " ")
	}
	contains(t, doctor(head+tail), "warning spire SPIRE reads all entries", "docs/how-to/upgrade.md")
	contains(t, doctor(head+manual+"\n"+tail), "ok spire")
}
