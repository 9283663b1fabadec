package server

import (
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/promisetest"
	"github.com/spirelet/spirelet/internal/spiretest"
)

func TestPromisedMetricsOfTheServerStay(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	enrolled(t, server, "n1", "10.0.1.7").granted()
	spiretest.Eventually(t, "the attestation to be counted", func() bool { return strings.Contains(metrics(t, server), "duration_seconds_count") })
	promisetest.Metrics(t, "spirelet-server", metrics(t, server))
}

func TestNewerFilesStopNoAttestationAndAreNotWrittenOver(t *testing.T) {
	t.Parallel()
	const newer = `{"version": 2}`
	server, files := spiretest.Init(t), []string{layout.ActivityFile, layout.RecordsFile, layout.StagedEntriesFile}
	for _, file := range files {
		must(t, os.WriteFile(server.Root.Path(file), []byte(newer), 0o600))
	}
	server.Start()
	enrolled(t, server, "n1", "10.0.1.7").granted()
	server.Stop()
	for _, file := range files {
		contains(t, server.Log(), file+" has version 2")
		if kept, err := os.ReadFile(server.Root.Path(file)); string(kept) != newer {
			t.Errorf("%s holds %s, %v", file, kept, err)
		}
	}
}
