package join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/node/kubeadmcert"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/attest"
)

// Options are the settings of a join.
type Options struct {
	serverconn.Target
	// Evidence overrides the configuration's, unless it is empty.
	Evidence string
	// Wait keeps trying while the server is down, or does not know the machine.
	Wait   bool
	DryRun bool
	// Kubeadm is what kubeadm is run with on a new node.
	Kubeadm *joinconfig.Config
	// ShellEnvironment is the process's environment before it took on the kubelet's proxy variables.
	ShellEnvironment []string
	// APIServers are HOST:PORTs that an adoption checks, besides those that the cluster lists.
	APIServers []string
	// PrepareHost, if set, runs on a machine that is a node already, after the checks that change
	// nothing and before the first change, also in a dry run. Its error ends the join with no rollback.
	PrepareHost func(context.Context, attest.Grant) error
}

// joining is one run of join.
type joining struct {
	host
	Options
	settings config.Config
	nodeIP   []netip.Addr
	server   serverconn.Server
	grant    state.State
	found    situation
	unit     kubelet.Unit
	dropIn   []byte
	// hadProxy is set if a kube-proxy ran on the node before the adoption. The adoption then waits for ours.
	hadProxy bool
	// patience is how long a step retries temporary faults without Wait.
	patience time.Duration
	// copyOf is the machine on which the disk was made, if that is another.
	copyOf string
}

// Join makes the machine a node on our certificates, whatever it was before,
// and reports each step to out.
func Join(ctx context.Context, root layout.Root, out io.Writer, options Options) (err error) {
	j := &joining{host: host{root: root, out: out}, Options: options}
	if j.nodeIP, err = parseNodeIP(j.Kubeadm.NodeIP); err != nil {
		return err
	}
	if j.settings, err = config.LoadPartial(root.Path(layout.ConfigFile)); err != nil {
		return err
	}
	j.settings.Evidence = cmp.Or(j.Evidence, j.settings.Evidence)
	j.settings.Evidence = prover.Kind(j.settings, root)
	if j.inCloud() {
		j.patience = cloudPatience
		j.warnOfFixedAddress()
	}
	if err := j.discover(ctx); err != nil {
		return err
	}
	if !j.DryRun {
		release, err := j.acquire(ctx)
		if err != nil {
			return err
		}
		defer release()
	}
	if err := j.attest(ctx); err != nil {
		return err
	}
	if j.copyOf != "" {
		if err := j.cleanCopiedDisk(ctx); err != nil {
			return err
		}
	} else if j.found, err = j.inspect(); err != nil {
		if _, damaged := errors.AsType[damagedKubeconfig](err); damaged {
			return hint.Wrap(err, "%s", j.replaceKubeconfig(j.grant.Node))
		}
		return err
	}
	if err := j.check(); err != nil {
		return err
	}
	if err := j.checkRole(); err != nil {
		return err
	}
	if err := j.checkUnit(); err != nil {
		return err
	}
	switch j.found.joinKind() {
	case adoption:
		return j.adopt(ctx)
	case refresh:
		return j.refresh(ctx)
	default:
		return j.joinFresh(ctx)
	}
}

func (j *joining) discover(ctx context.Context) error {
	j.step("trust", "Checking %s against --ca-hash", j.Address)
	return j.retry(ctx, func() (err error) {
		j.server, err = serverconn.Discover(ctx, j.Address, j.TrustDomain, j.Pins)
		return err
	})
}

func (j *joining) attest(ctx context.Context) error {
	j.step("attest", "Proving which machine this is")
	prover, err := prover.Prover(j.settings, j.root)
	if err != nil {
		return err
	}
	err = j.retry(ctx, func() (err error) {
		j.grant.Grant, err = j.server.Check(ctx, prover, "")
		return err
	})
	if err != nil {
		return err
	}
	j.step("attest", "This is %s (%s), of the cluster at %s", j.grant.Node, joinAddresses(j.grant.Addresses), j.grant.APIServer)
	return j.detectCopiedDisk(ctx, prover)
}

// check finds, before anything is written, what would make the join fail or harm.
func (j *joining) check() error {
	if _, err := layout.FindSPIRE("spire-agent"); err != nil {
		return err
	}
	if err := kubelet.CheckMode(j.settings.CredentialMode, j.grant); err != nil {
		return err
	}
	if err := j.Kubeadm.CheckName(j.grant.Node); err != nil {
		return err
	}
	if err := j.Kubeadm.SetProviderID(j.grant.ProviderID); err != nil {
		return err
	}
	previous, err := state.Load(j.root)
	if errors.Is(err, versioned.ErrNewer) {
		return err
	}
	switch j.found.owner {
	case kubeadm:
		name, err := kubeadmcert.NodeName(j.found.conf.ClientCert)
		if err != nil {
			return hint.Wrap(fmt.Errorf("cannot tell which node %s is for: %w", layout.KubeletKubeconfig, err), "%s", j.replaceKubeconfig(j.grant.Node))
		}
		return checkSameNode(name, j.found.conf.CA, j.grant, j.startOver("kubeadm reset"))
	case spirelet:
		if err == nil {
			return j.checkRejoin(previous)
		}
	case nobody:
		// kubeadm would join it as a worker.
		if j.root.Has(layout.APIServerManifest) && !j.found.installed {
			return hint.Wrap(fmt.Errorf("this host runs a control plane, and has no %s", layout.KubeletKubeconfig), "%s", j.replaceKubeconfig(j.grant.Node))
		}
	}
	return nil
}

// checkRejoin accepts a new cluster CA from the server that the node joined before:
// the CA may have been replaced while the node was off.
func (j *joining) checkRejoin(previous state.State) error {
	if j.settings.TrustDomain == j.TrustDomain && j.settings.Server == j.Address {
		previous.ClusterCA = j.grant.ClusterCA
	}
	return checkSameNode(previous.Node, []byte(previous.ClusterCA), j.grant, j.startOver("spirelet leave"))
}

// checkSameNode keeps a running node from changing its name or cluster: its
// pods, volumes and labels belong to the old Node.
func checkSameNode(name string, ca []byte, grant state.State, startOver string) error {
	if !shareCA(ca, []byte(grant.ClusterCA)) {
		return hint.Wrap(fmt.Errorf("this machine is a node of another cluster than the one at %s: their CAs differ", grant.APIServer),
			"check the join line. To move the machine: %s", startOver)
	}
	if name != grant.Node {
		return hint.Wrap(fmt.Errorf("this machine is the node %s, but the server calls it %s", name, grant.Node),
			"enrol it as %s. To rename it: %s", name, startOver)
	}
	return nil
}

// shareCA reports whether two PEM bundles have a key in common.
func shareCA(a, b []byte) bool { return certset.Readable(a).HasAny(certset.Readable(b).Digests()...) }

// cluster returns the API server at the given URL, as seen with our certificate.
func (j *joining) cluster(server string) *cluster {
	return &cluster{node: j.grant.Node, server: server, ca: []byte(j.grant.ClusterCA), certFile: j.root.Path(layout.KubeletClientFile)}
}

func (j *joining) prepareHost(ctx context.Context) error {
	if j.PrepareHost == nil {
		return nil
	}
	return j.PrepareHost(ctx, j.grant.Grant)
}

func (j *joining) kubeProxy() bool { return j.grant.Has(identity.KubeProxy) }

func (j *joining) membership() config.Membership {
	m := config.Membership{TrustDomain: j.TrustDomain, Server: j.Address, CAHashes: j.Pins, Evidence: j.settings.Evidence}
	if j.inCloud() {
		m.MetadataEndpoint = j.settings.Metadata.Endpoint
	}
	if os.Getenv(config.TPMEnv) != "" {
		m.TPMDevice = j.settings.TPM.Device
	}
	return m
}
