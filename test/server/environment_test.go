package server

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

func TestSPIRECollectsGarbageSoonerUnlessTheOperatorSaysOtherwise(t *testing.T) {
	t.Parallel()
	server := spiretest.Init(t)
	for set, want := range map[string]string{"": "40", "200": "200"} {
		server.Env = append(server.Env, "GOGC="+set)
		server.Start()
		environment, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", server.PID()))
		must(t, err)
		if !slices.Contains(strings.Split(string(environment), "\x00"), "GOGC="+want) {
			t.Errorf("with GOGC=%q, SPIRE lacks GOGC=%s", set, want)
		}
		server.Stop()
	}
}
