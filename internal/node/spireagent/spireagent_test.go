package spireagent

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestEachStartHasAnEmptyFolderAndKeepsKeysInMemory(t *testing.T) {
	root := layout.Root(t.TempDir())
	cached := filepath.Join(root.Path(layout.AgentDir), "data", "agent-data.json")
	must(t, errors.Join(os.MkdirAll(filepath.Dir(cached), 0o700), os.WriteFile(cached, nil, 0o600)))
	must(t, state.State{Grant: attest.Grant{Node: "node1", PollSeconds: 30, Roles: []attest.Role{{Name: "kubelet-client", LifetimeSeconds: 4 * 86400}}}}.Save(root))
	cfg := config.Default()
	cfg.TrustDomain, cfg.Server = svidtest.Domain, "[fd00::1]:8081"

	path, err := prepare(root, cfg, `/opt/a "b"/spirelet`)
	must(t, err)
	if _, err := os.Stat(cached); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the cached identity: %v", err)
	}
	text, err := os.ReadFile(path)
	must(t, err)
	for _, want := range []string{`KeyManager "memory"`, `availability_target = "72h0m0s"`, `sync_interval = "30s"`, `= "fd00::1"`, `= "/opt/a \"b\"/spirelet"`, "trust_bundle_path"} {
		if !strings.Contains(string(text), want) {
			t.Errorf("the configuration lacks %s", want)
		}
	}
}

func TestOnlyARefusedAgentWaitsAndAPassedCheckEndsTheWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		root := layout.Root(t.TempDir())
		must(t, os.MkdirAll(root.Path(layout.RunDir), 0o700))
		wantPause := func(least, most time.Duration) {
			t.Helper()
			start := time.Now()
			must(t, pause(t.Context(), root))
			if took := time.Since(start); took < least || took > most {
				t.Errorf("waited %s, want %s to %s", took, least, most)
			}
		}
		must(t, markRefused(root))
		wantPause(30*time.Second, 61*time.Second)
		wantPause(0, 0)

		must(t, markRefused(root))
		time.AfterFunc(3*time.Second, func() { _ = EndPause(root) })
		wantPause(3*time.Second, 4*time.Second)
	})
}
