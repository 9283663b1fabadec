package initcluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/retry"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
	"github.com/spirelet/spirelet/pkg/attest"
)

// startPatience is how long a server that has just been started may fail to answer.
const startPatience = 30 * time.Second

// poolAdvice is what a cloud VM needs in the policy.
const poolAdvice = "a pool with controlPlane: true and privileged: true"

// enrollArgs is the command that enrols this machine. A cloud VM needs an approval however young it is, because the
// server has no API server to ask whether the VM runs pods.
func (m *maker) enrollArgs() []string {
	if m.inCloud() {
		return []string{"approve", m.vm.Instance, "--host-key", m.vm.HostKey.String()}
	}
	args := []string{"enroll", m.Flags.NodeName, "--ek", m.ek.String()}
	for _, address := range m.nodeIPs() {
		args = append(args, "--address", address)
	}
	return append(args, "--control-plane")
}

// describeVM makes the host key if there is none, so it is not one of the checks.
func (m *maker) describeVM(ctx context.Context) error {
	if !m.inCloud() {
		return nil
	}
	proof, err := prover.Prover(m.settings, m.root)
	if err == nil {
		m.vm, err = hostkey.Describe(ctx, proof)
	}
	return err
}

// enroll approves a VM's host key, or adds a TPM to the policy. If the policy has that already, it is only marked as a
// control-plane host, and keeps its other settings.
func (m *maker) enroll(ctx context.Context) error {
	if err := m.describeVM(ctx); err != nil {
		return err
	}
	if m.local.own.ControlPlane { // a policy that is kept in Git cannot be edited here
		return nil
	}
	args := m.enrollArgs()
	if m.local.own.Name != "" {
		args = []string{"enroll", m.Flags.NodeName, "--control-plane", "--replace"}
	}
	_, err := m.capture(ctx, m.serverPath, args...)
	return err
}

// attest checks that the server will admit this machine, before kubeadm makes a cluster that it could then not join.
func (m *maker) attest(ctx context.Context) error {
	if err := m.describeVM(ctx); err != nil {
		return err
	}
	var granted state.State
	start, shown := time.Now(), ""
	err := retry.Poll(ctx, retry.Backoff{First: time.Second, Max: 10 * time.Second}, func() (err error) {
		granted.Grant, err = m.askServer(ctx)
		_, refused := errors.AsType[*attest.Refusal](err)
		starting := err != nil && !refused && !m.elsewhere && time.Since(start) < startPatience
		switch {
		case err == nil:
			err = m.checkGrant(granted)
		case m.elsewhere:
			err = m.withServerSteps(err)
		case m.inCloud() && !refused:
			err = withAdvice(err, "the first pool in %s that holds this VM must be %s. Then run the same command again", layout.PolicyFile, poolAdvice)
		}
		if err == nil || !m.Wait && !starting {
			return retry.Permanent(err) // nil stays nil
		}
		if m.Wait && err.Error() != shown {
			shown = err.Error()
			m.step("wait", "%s; %s", shown, hint.Of(err))
		}
		return err
	})
	if err != nil {
		return err
	}
	m.step("attest", "This is %s (%s)", granted.Node, m.Flags.NodeIP)
	m.Flags.ProviderID, m.kubeProxy, m.lifetime = granted.ProviderID, granted.Has(identity.KubeProxy), granted.Lifetime(identity.KubeletClient)
	return m.writeConfig(ctx)
}

func (m *maker) askServer(ctx context.Context) (attest.Grant, error) {
	server, err := serverconn.Discover(ctx, m.Server.Address, m.Server.TrustDomain, m.Server.Pins)
	if err != nil {
		return attest.Grant{}, err
	}
	proof, err := prover.Prover(m.settings, m.root)
	if err != nil {
		return attest.Grant{}, err
	}
	return server.Check(ctx, proof, "")
}

// withServerSteps says what a server elsewhere needs from the operator, who alone can vouch for the new CA.
func (m *maker) withServerSteps(err error) error {
	admit := "run `spirelet-server " + strings.Join(m.enrollArgs(), " ") + "` there"
	if m.inCloud() {
		admit = "give this VM " + poolAdvice + ", and " + admit
	}
	return withAdvice(err, "copy %s, which is no secret, to the server's cluster.caFile, and %s. Then run the same command again, or pass --wait", m.resolved.CAFile(), admit)
}

// withAdvice is hint.Wrap, but keeps the hint that err has.
func withAdvice(err error, format string, args ...any) error {
	if own := hint.Of(err); own != "" {
		err = fmt.Errorf("%w: %s", err, own)
	}
	return hint.Wrap(err, format, args...)
}

func (m *maker) checkGrant(granted state.State) error {
	if !sameServer(granted.APIServer, m.apiServer()) {
		return hint.Wrap(fmt.Errorf("the server is that of the cluster at %s, and this one would be at %s", granted.APIServer, m.apiServer()),
			"--control-plane-endpoint must be the policy's cluster.apiServer")
	}
	own, err := certset.Read(m.root.Path(m.resolved.CAFile()))
	if err != nil {
		return err
	}
	if !certset.Readable([]byte(granted.ClusterCA)).HasAny(identity.CertDigest(own[0])) {
		return hint.Wrap(errors.New("the server has the CA of another cluster"), "if that cluster is gone, copy %s to the server's cluster.caFile", m.resolved.CAFile())
	}
	if err := m.takeName(granted.Node); err != nil {
		return err
	}
	advice := "on the server, run `spirelet-server " + strings.Join(m.enrollArgs(), " ") + " --replace`"
	if m.inCloud() {
		advice = "its pool needs controlPlane: true, and --node-ip must be an address that the cloud reports"
	}
	if !granted.ControlPlane {
		return hint.Wrap(fmt.Errorf("the policy does not mark %s as a control-plane host", granted.Node), "%s", advice)
	}
	for _, text := range m.nodeIPs() {
		if address, _ := netip.ParseAddr(text); !slices.Contains(granted.Addresses, address.Unmap()) {
			return hint.Wrap(fmt.Errorf("the node's address %s is not among those granted, %v", text, granted.Addresses), "%s", advice)
		}
	}
	return kubelet.CheckMode(m.settings.CredentialMode, granted)
}
