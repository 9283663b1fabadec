package main

import (
	"context"
	"errors"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	"github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	"github.com/spirelet/spirelet/internal/lab/cloudfake/gcp"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"spirelet": main}) }

func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Setenv("SPIRELET_TEST_ROOT", env.WorkDir)
			env.Setenv("SPIRELET_TPM", env.WorkDir+"/no-tpm") // never this machine's own
			env.Setenv("SPIRELET_DMI", env.WorkDir+"/dmi")
			env.Setenv("SPIRELET_METADATA", "http://127.0.0.1:1")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"joined": func(ts *testscript.TestScript, _ bool, _ []string) { joined(t, ts) },
			"swtpm": func(ts *testscript.TestScript, _ bool, _ []string) {
				if _, err := exec.LookPath("swtpm"); err != nil {
					ts.Fatalf("guard this script with [!exec:swtpm] skip")
				}
				ts.Setenv("SPIRELET_TPM", tpmtest.Start(t).Socket)
			},
			"vm":            vm,
			"await-daemon":  awaitDaemon,
			"await-outputs": awaitOutputs,
		},
	})
}

// joined lays out the files of a node whose SPIRE server and API server are both down.
func joined(t *testing.T, ts *testscript.TestScript) {
	root, ca := layout.Root(ts.MkAbs(".")), svidtest.NewCA(t)
	grant := attest.Grant{Node: "node1", APIServer: "https://127.0.0.1:1", ClusterCA: ca.PEM()}
	for _, role := range identity.Roles() {
		grant.Roles = append(grant.Roles, attest.Role{Name: string(role), LifetimeSeconds: 3600})
		ts.Check(sink.New(root).Put(layout.CredentialFile(role), ca.Node("node1", role, time.Hour).PEM()))
	}
	ts.Check(state.State{Grant: grant}.Save(root))
	ts.Check(serverconn.SaveBundle(root, ca.Bundle()))
}

// vm makes the machine a new one in the named cloud.
func vm(ts *testscript.TestScript, _ bool, args []string) {
	fake := map[string]func() cloudfake.Cloud{
		"aws":   func() cloudfake.Cloud { return aws.New() },
		"gcp":   func() cloudfake.Cloud { return gcp.New() },
		"azure": func() cloudfake.Cloud { return azure.New() },
	}[args[0]]()
	id, _ := fake.Launch(cloudfake.Machine{Name: "node1", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.1")}})
	metadata := httptest.NewServer(fake.Metadata(id))
	ts.Defer(metadata.Close)
	ts.Setenv("SPIRELET_METADATA", metadata.URL)
	dmi := ts.Getenv("SPIRELET_DMI")
	ts.Check(errors.Join(os.RemoveAll(dmi), os.Mkdir(dmi, 0o755)))
	for name, value := range fake.DMI() {
		ts.Check(os.WriteFile(filepath.Join(dmi, name), []byte(value), 0o644))
	}
}

func awaitDaemon(ts *testscript.TestScript, _ bool, _ []string) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if _, err := os.Stat(ts.MkAbs("." + layout.StatusSocket)); err == nil {
			return
		}
	}
	ts.Fatalf("still %s", status.CodeDaemonDown)
}

func awaitOutputs(ts *testscript.TestScript, _ bool, _ []string) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		outputs := status.Read(context.Background(), layout.Root(ts.MkAbs("."))).Outputs
		if len(outputs) > 0 && !slices.ContainsFunc(outputs, func(o status.Output) bool { return o.Pending }) {
			return
		}
	}
	ts.Fatalf("an output is still pending")
}
