package host

import (
	"bytes"
	_ "embed"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"text/template"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/policy"
)

const (
	// caTTL lets SPIRE issue the longest lifetime that a policy allows. SPIRE caps a lifetime at a sixth of it.
	caTTL       = 6 * policy.MaxLifetime
	maxAgentTTL = time.Hour

	// server.conf is written only once, so it reads what may change from these environment variables.
	binaryVariable       = "SPIRELET_SERVER_BINARY"
	databaseTypeVariable = "SPIRELET_DATABASE_TYPE"
	databaseVariable     = "SPIRELET_DATABASE"
)

//go:embed server.conf.tmpl
var configTemplate string

// agentTTLLimit is short enough that every renewal follows an attestation of the agent.
func agentTTLLimit(l policy.Lifetimes) time.Duration { return min(l.Client, l.Serving) * 2 / 5 }

func agentTTL(l policy.Lifetimes) time.Duration {
	return min(maxAgentTTL, agentTTLLimit(l)).Truncate(time.Second)
}

func dataDir(root layout.Root) string {
	return filepath.Join(root.Path(layout.ServerStateDir), "spire")
}

func renderConfig(root layout.Root, o Options, ca authority) ([]byte, error) {
	quote := func(parts ...string) string { return strconv.Quote(strings.Join(parts, "")) }
	parsed, err := template.New("").Funcs(template.FuncMap{"quote": quote}).Parse(configTemplate)
	if err != nil {
		return nil, err
	}
	var text bytes.Buffer
	err = parsed.Execute(&text, struct {
		TrustDomain, BindAddress, AdminSocket, DataDir, RootCert, RootKey, MetricsAddress string

		BindPort        uint16
		AgentTTL, CATTL time.Duration
		SelfSigned      bool
	}{
		TrustDomain:    o.TrustDomain.Name(),
		BindAddress:    o.Listen.Addr().String(),
		BindPort:       o.Listen.Port(),
		AdminSocket:    root.Path(layout.AdminSocket),
		DataDir:        dataDir(root),
		RootCert:       root.Path(layout.RootCertFile),
		RootKey:        root.Path(layout.RootKeyFile),
		MetricsAddress: o.MetricsAddress,
		AgentTTL:       agentTTL(o.Lifetimes),
		CATTL:          caTTL,
		SelfSigned:     ca.selfSigned(),
	})
	return text.Bytes(), err
}

var agentTTLLine = regexp.MustCompile(`(?m)^\s*agent_ttl\s*=\s*"([^"]*)"`)

// AgentTTLWarning returns a sentence if server.conf does not suit these lifetimes, else "".
func AgentTTLWarning(root layout.Root, l policy.Lifetimes) string {
	path := root.Path(layout.ServerConfigFile)
	text, _ := os.ReadFile(path) // a policy is also checked on hosts that are not servers
	line := agentTTLLine.FindSubmatch(text)
	if line == nil {
		return ""
	}
	if ttl, err := time.ParseDuration(string(line[1])); err != nil || ttl <= agentTTLLimit(l) {
		return ""
	}
	return fmt.Sprintf("agent_ttl is more than 0.4 of the shortest lifetime, %v: set it to %q in %s, and restart %s",
		yamlfile.Duration(min(l.Client, l.Serving)), agentTTL(l), path, layout.ServerUnit)
}

var (
	eventsCacheLine = regexp.MustCompile(`(?m)^[^#\n]*\bevents_based_cache\s*=\s*"?(\w+)`)
	fullReloadLine  = regexp.MustCompile(`(?m)^[^#\n]*\bfull_cache_reload_interval\s*=`)
)

// EntryCacheWarning returns a sentence if server.conf lacks settings of SPIRE's entry cache that init
// writes today, else "". An operator who has turned the events off gets none.
func EntryCacheWarning(root layout.Root) string {
	text, err := os.ReadFile(root.Path(layout.ServerConfigFile))
	switch events := eventsCacheLine.FindSubmatch(text); {
	case err != nil: // a site's own SPIRE has none
	case events == nil:
		return "SPIRE reads all entries every 5 s, which costs CPU and delays a new node"
	case string(events[1]) == "true" && !fullReloadLine.Match(text):
		return "SPIRE may miss a change to its entries for a day"
	}
	return ""
}

// EntryCacheRemedy follows an EntryCacheWarning.
const EntryCacheRemedy = "add the `experimental` block of docs/how-to/upgrade.md to " + layout.ServerConfigFile + ", and restart " + layout.ServerUnit

// metricsArgument finds the flag, as one argument or two, outside a comment.
var metricsArgument = regexp.MustCompile(`(?m)^(?:[^#/\n]|/[^#/\n])*?"--metrics-address(?:=|",\s*")([^"]*)"`)

// SyncMetricsAddress is the port after that of the server's own metrics, so that one setting opens
// or closes both. It is empty for none.
func SyncMetricsAddress(root layout.Root) string {
	address := DefaultMetricsAddress
	text, _ := os.ReadFile(root.Path(layout.ServerConfigFile)) // a site's own SPIRE has none
	if found := metricsArgument.FindSubmatch(text); found != nil {
		address = string(found[1])
	}
	host, digits, _ := net.SplitHostPort(address)
	port, err := strconv.Atoi(digits)
	if err != nil || port <= 0 || port >= math.MaxUint16 {
		return ""
	}
	return net.JoinHostPort(host, strconv.Itoa(port+1))
}
