//go:build lab

package server

import (
	"os"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// Of two policies that deny a request, the API server names one at random. So the policy of
// `enforce` must not judge doctor's request at all, which shows once it is the only one.
func TestEnforceHasNoSayInDoctorsVerdict(t *testing.T) {
	server := spiretest.Start(t)
	b := startBare(t, server)
	must(t, os.WriteFile(server.ClusterCAFile, b.ServerCA.PEM, 0o600))
	writePolicy(t, server, strings.NewReplacer(spiretest.APIServer, b.URL, "kubeProxy: true", "kubeProxy: false").Replace(readPolicy(t, server)))
	server.Must("cluster", "apply")
	server.Must("enforce")
	awaitVerdict := func(verdict string) {
		t.Helper()
		spiretest.Eventually(t, "the verdict "+verdict, func() bool {
			output, _ := server.Command("doctor").Output() // the line has the verdict
			if strings.Contains(string(output), "spirelet-enforce") {
				t.Fatalf("doctor says:\n%s", output)
			}
			return strings.Contains(strings.Join(strings.Fields(string(output)), " "), verdict+" admission-policy")
		})
	}
	awaitVerdict("ok")
	b.Kubectl("", "delete validatingadmissionpolicybinding "+layout.NoCSRPolicy)
	awaitVerdict("failed")
}
