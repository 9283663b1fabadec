//go:build lab

package cluster

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// startWorkloadAPI runs a stock SPIRE agent that offers this user's processes these IDs, and returns its address.
func startWorkloadAPI(t *testing.T, server *spiretest.Server, lifetime time.Duration, ids ...spiffeid.ID) string {
	spire := func(line string) string {
		output, err := exec.Command(filepath.Join(spiretest.Dir(t), "spire-server"), append(strings.Fields(line), "-socketPath", server.Root.Path(layout.AdminSocket))...).CombinedOutput()
		if err != nil {
			t.Fatalf("spire-server %s: %v\n%s", line, err, output)
		}
		return string(output)
	}
	token := strings.Fields(spire("token generate"))[1]
	for _, id := range ids {
		spire(fmt.Sprintf("entry create -parentID spiffe://%s/spire/agent/join_token/%s -spiffeID %s -selector unix:uid:%d -x509SVIDTTL %.0f",
			server.Domain, token, id, os.Getuid(), lifetime.Seconds()))
	}
	dir := server.Root.Path("agent")
	host, port, _ := net.SplitHostPort(server.Address)
	for path, text := range map[string]string{
		dir + ".pem": spire("bundle show"),
		dir + ".conf": fmt.Sprintf(`agent {
			trust_domain = %q, server_address = %q, server_port = %s, join_token = %q, log_level = "ERROR"
			data_dir = "%[5]s", trust_bundle_path = "%[5]s.pem", socket_path = "%[5]s.sock"
			experimental { sync_interval = "1s" }
		}
		plugins {
			NodeAttestor "join_token" { plugin_data {} }
			KeyManager "memory" { plugin_data {} }
			WorkloadAttestor "unix" { plugin_data {} }
		}`, server.Domain, host, port, token, dir),
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	agent := exec.CommandContext(t.Context(), filepath.Join(spiretest.Dir(t), "spire-agent"), "run", "-config", dir+".conf")
	agent.Stdout, agent.Stderr, agent.SysProcAttr = t.Output(), t.Output(), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := agent.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = agent.Wait() })
	return "unix://" + dir + ".sock"
}
