//go:build lab

package initcluster

import (
	"fmt"
	"net/http/httptest"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	fakeaws "github.com/spirelet/spirelet/internal/lab/cloudfake/aws"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// launch makes the host a VM. It returns the part of a policy with which server makes that VM a control-plane host.
func (w *world) launch(server *spiretest.Server) (vm cloud.Instance, policy string) {
	aws := fakeaws.New()
	id, vm := aws.Launch(cloudfake.Machine{Name: "cp1", Addresses: []netip.Addr{netip.MustParseAddr(w.options.Flags.AdvertiseAddress)}})
	metadata, api := httptest.NewServer(aws.Metadata(id)), httptest.NewTLSServer(aws.API())
	w.t.Cleanup(metadata.Close)
	w.t.Cleanup(api.Close)
	w.t.Setenv(config.MetadataEnv, metadata.URL)
	w.options.Evidence, w.options.Flags.NodeName = aws.Kind(), ""
	settings, env, err := aws.Access(api.URL, w.t.TempDir())
	w.must(err)
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		w.t.Setenv(name, value)
	}
	server.Env = append(server.Env, env...)
	w.put("/cloud.crt", string(certset.Set{api.Certificate()}.PEM()))
	scope := aws.Scope()
	return vm, fmt.Sprintf(`clouds: {aws: {tlsCAFile: %q, apiEndpoint: %q, proofEndpoint: %q}}
pools: [{name: cp, cloud: aws, account: %q, region: %q, memberOf: %q, namePattern: "i-*", controlPlane: true, privileged: true}]
`, w.root.Path("/cloud.crt"), settings.APIEndpoint, settings.ProofEndpoint, scope.Account, scope.Region, scope.MemberOf)
}

// pasted returns the arguments of the server's command that a hint gives.
func pasted(printed string) []string {
	return strings.Fields(regexp.MustCompile("run `spirelet-server (.*?)`").FindStringSubmatch(printed)[1])
}

func TestOnAVMInitAsksForAPoolAndApprovesItsOwnKey(t *testing.T) {
	w := newWorld(t)
	w.startAPIServer()
	vm, pool := w.launch(w.server)
	w.refuses("joins through a pool")
	w.server.Must(append(pasted(w.fails("spirelet-server init")), "--no-start", "--listen", w.server.Address, "--metrics-address", w.server.Metrics)...)
	w.put(layout.PolicyFile, w.read(layout.PolicyFile)+strings.Replace(pool, "controlPlane: true", "controlPlane: false", 1))
	w.refuses("a pool with controlPlane: true")
	w.put(layout.PolicyFile, strings.Replace(w.read(layout.PolicyFile), "controlPlane: false", "controlPlane: true", 1))
	w.server.Must("policy", "check")

	w.succeeds("This is "+vm.Name, "start it in a pool")
	w.holds(w.read(layout.KubeletKubeconfig), "system:node:"+vm.Name)
}

func TestOnAVMWithAServerElsewhereInitPrintsTheApproval(t *testing.T) {
	w := newWorld(t)
	w.startAPIServer()
	server := spiretest.Init(t, "--api-server", "https://"+w.options.Flags.ControlPlaneEndpoint)
	vm, pool := w.launch(server)
	policy, err := os.ReadFile(server.Root.Path(layout.PolicyFile))
	w.must(err)
	w.must(os.WriteFile(server.Root.Path(layout.PolicyFile), append(policy, pool...), 0o600))
	server.Start()
	w.options.Server = serverconn.Target{Address: server.Address, TrustDomain: server.Domain, Pins: []identity.Digest{server.CAHash}}

	printed := w.fails("copy "+layout.ClusterCAFile, "no API server answers")
	w.must(os.WriteFile(server.ClusterCAFile, []byte(w.read(layout.ClusterCAFile)), 0o600))
	server.Must(pasted(printed)...)
	w.succeeds("This is " + vm.Name)
}
