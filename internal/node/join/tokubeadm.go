package join

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubeadmcert"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/state"
)

const (
	signingTimeout      = 2 * time.Minute
	restoreProxyTimeout = 30 * time.Second
)

// Bootstrap is the credential with which a node asks the cluster for a
// certificate. With the zero Bootstrap, the node signs one with the CA's key.
type Bootstrap struct {
	Token string
	// API is a client with the right to have a kubelet's CSR approved.
	API *kubeapi.Client
}

// reverting is one run of leave --to-kubeadm.
type reverting struct {
	host
	found   situation
	certDir string
	// cluster uses the certificate that the kubelet will get.
	cluster *cluster
	// These say what liftDenial has done.
	stoppedDenying, toldServer bool
}

// ToKubeadm puts a node back on kubeadm's certificates, with its pods running.
// It needs neither SPIRE nor a valid certificate of ours. It calls confirm before
// the first change.
func ToKubeadm(ctx context.Context, root layout.Root, out io.Writer, bootstrap Bootstrap, confirm func() error) (err error) {
	r := &reverting{host: host{root: root, out: out}}
	if err := r.check(bootstrap); err != nil || !r.found.installed {
		return err
	}
	if err := confirm(); err != nil {
		return err
	}
	release, err := r.acquire(ctx)
	if err != nil {
		return err
	}
	defer release()
	// The machine may have changed while confirm waited for an answer.
	if err := r.check(bootstrap); err != nil || !r.found.installed {
		return err
	}
	r.certDir = r.host.certDir(ctx)

	kubeconfig, err := r.prepare(ctx, bootstrap)
	if err != nil {
		return errors.Join(err, r.resumeDenial())
	}
	undo, err := r.prepareUndo()
	if err != nil {
		return errors.Join(err, r.resumeDenial())
	}
	n, err := r.switchBack(ctx, kubeconfig)
	if err != nil && r.found.owner == spirelet {
		return r.rollBack(ctx, err, undo)
	}
	if err != nil {
		return err
	}
	r.restoreProxy(ctx, n)
	if r.toldServer {
		// Tell the server again. Until now the daemon could attest, and the Node's report said that it is adopted, either of
		// which undoes the first message.
		if err := r.attestLeaving(ctx); err != nil {
			r.warn("The server did not answer again: %v. If the API servers deny this node, run `spirelet-server readmit --name-only %s`, and in an enforced cluster add the name to `enforce --except`", err, r.cluster.node)
		}
	}
	r.step("clean", "Removing spirelet's units and certificates")
	if err := r.uninstall(ctx); err != nil {
		return err
	}
	r.warnOfNoRenewal(ctx)
	r.reportDone(n, "kubeadm's certificates")
	r.step("done", "Unless the kubelet has serverTLSBootstrap, it now serves a self-signed certificate: `kubectl logs` and `exec` fail for it while API servers have --kubelet-certificate-authority")
	return nil
}

func (r *reverting) check(bootstrap Bootstrap) (err error) {
	if r.found, err = r.inspect(); err != nil {
		return err
	}
	switch {
	case !r.found.installed:
		r.step("done", notJoined)
	case !r.found.configured || r.found.owner == nobody && r.found.journal != nil:
		return hint.Wrap(errors.New("this machine is not a node: it was reset, or its join did not finish"), "run `spirelet leave`, then `kubeadm join`")
	case r.needsCertificate() && bootstrap == Bootstrap{} && !r.root.Has(layout.ClusterCAKeyFile):
		return hint.Wrap(errors.New("a node without the cluster CA's key needs a token to get a certificate"),
			"run `kubeadm token create` on a control-plane host, and pass what it prints to --token")
	default:
		return r.checkNoPodNeedsOutputs()
	}
	return nil
}

// needsCertificate is false if an adoption or an earlier run was cut short, and
// left kubeadm's certificate on the node.
func (r *reverting) needsCertificate() bool {
	return r.found.owner != kubeadm && !r.found.halfAdopted()
}

// prepare returns the kubelet.conf to switch to, once its certificate has been
// seen to work. Up to here the kubelet is untouched.
func (r *reverting) prepare(ctx context.Context, bootstrap Bootstrap) ([]byte, error) {
	if r.found.halfAdopted() {
		if err := r.stopUnits(ctx); err != nil {
			return nil, err
		}
		err := atomicfile.Write(r.root.Path(layout.KubeletKubeconfig), r.found.journal.Replaced, 0o600)
		if err != nil {
			return nil, err
		}
		if r.found, err = r.inspect(); err != nil {
			return nil, err
		}
	}
	if !r.needsCertificate() {
		name, err := kubeadmcert.NodeName(r.found.conf.ClientCert)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", layout.KubeletKubeconfig, err)
		}
		r.cluster = &cluster{node: name, server: r.found.conf.Server, ca: r.found.conf.CA, cert: kubeadmcert.Combine(r.found.conf)}
		if err := r.liftDenial(ctx); err != nil {
			return nil, err
		}
		return os.ReadFile(r.root.Path(layout.KubeletKubeconfig))
	}

	grant, err := r.lastGrant()
	if err != nil {
		return nil, err
	}
	r.cluster = &cluster{node: grant.Node, server: grant.APIServer, ca: []byte(grant.ClusterCA)}
	if r.cluster.cert, err = r.obtain(ctx, bootstrap); err != nil {
		return nil, err
	}
	api, err := r.cluster.api()
	if err != nil {
		return nil, err
	}
	// Only now, so that a wrong token changes nothing.
	if err := r.liftDenial(ctx); err != nil {
		return nil, err
	}
	switch user, err := r.whoAmI(ctx, api); {
	case err != nil && kubeapi.Code(err) == 0 && bootstrap == Bootstrap{}:
		r.warn("%v. Going on, since the API server may be waiting for this kubelet to start it", err)
	case err != nil:
		return nil, fmt.Errorf("trying the new certificate: %w", err)
	case user != identity.NodeUserPrefix+grant.Node:
		return nil, fmt.Errorf("the API server takes the new certificate for %q", user)
	}
	if err := kubeadmcert.Store(r.root, r.certDir, r.cluster.cert, time.Now()); err != nil {
		return nil, err
	}
	return kubeadmcert.Kubeconfig(r.cluster.server, r.cluster.ca, r.certDir), nil
}

// lastGrant returns the node's name and cluster. In an emergency the state may
// be damaged too, and the kubelet's files then say the same.
func (r *reverting) lastGrant() (state.State, error) {
	grant, err := state.Load(r.root)
	grant.APIServer = cmp.Or(r.found.conf.Server, grant.APIServer)
	if err == nil {
		return grant, nil
	}
	cert, certErr := os.ReadFile(r.root.Path(layout.KubeletClientFile))
	ca, caErr := os.ReadFile(r.root.Path(layout.ClusterCAFile))
	name, nameErr := kubeadmcert.NodeName(cert)
	if errors.Join(certErr, caErr, nameErr) != nil || grant.APIServer == "" {
		return grant, hint.Wrap(fmt.Errorf("cannot tell which node this is: %w", err), "on a worker, run `spirelet leave`, then `kubeadm join`; on a control-plane host, see \"By hand\" in docs/how-to/back-out.md")
	}
	grant.Node, grant.ClusterCA = name, string(ca)
	return grant, nil
}

func (r *reverting) obtain(ctx context.Context, bootstrap Bootstrap) (kubeadmcert.PEM, error) {
	c := r.cluster
	if bootstrap == (Bootstrap{}) {
		r.step("certificate", "Signing a certificate for %s with %s", c.node, layout.ClusterCAKeyFile)
		return kubeadmcert.Sign(r.root, c.node, time.Now())
	}
	api := bootstrap.API
	if api == nil {
		anonymous, err := kubeapi.New(c.server, c.ca, nil)
		if err != nil {
			return nil, err
		}
		api = anonymous.WithToken(bootstrap.Token)
	}
	r.step("certificate", "Asking the cluster for a certificate for %s", c.node)
	ctx, cancel := context.WithTimeout(ctx, signingTimeout)
	defer cancel()
	return kubeadmcert.Request(ctx, api, c.node, func(name string) { r.step("certificate", "Waiting for the CSR %s to be approved and signed", name) })
}

// prepareUndo returns the function that puts the kubelet back on our certificates.
func (r *reverting) prepareUndo() (func(context.Context) error, error) {
	kubeconfig, err := os.ReadFile(r.root.Path(layout.KubeletKubeconfig))
	if err != nil && r.found.owner == spirelet { // otherwise there is nothing to go back to
		return nil, err
	}
	grant, _ := state.Load(r.root) // without it, the Node still has its label
	return func(ctx context.Context) error {
		if _, err := kubelet.WriteDropIn(r.root, grant.Has(identity.KubeProxy)); err != nil {
			return err
		}
		if err := r.units.Reload(ctx); err != nil {
			return err
		}
		if err := atomicfile.Write(r.root.Path(layout.KubeletKubeconfig), kubeconfig, 0o600); err != nil {
			return err
		}
		// The drop-in makes this start our units too.
		if err := r.units.Restart(ctx, layout.KubeletUnit); err != nil {
			return err
		}
		_, err := kubeadmcert.Purge(r.root, r.certDir, r.cluster.node)
		return errors.Join(err, r.resumeDenial())
	}, nil
}

// switchBack replaces kubelet.conf before it removes the drop-in: the kubelet
// can start on kubeadm's file with our flags, but not the other way round.
func (r *reverting) switchBack(ctx context.Context, kubeconfig []byte) (node, error) {
	r.step("kubelet", "Restarting the kubelet on kubeadm's certificate; pods keep running")
	if err := r.stopUnits(ctx); err != nil {
		return node{}, err
	}
	if _, err := atomicfile.Ensure(r.root.Path(layout.KubeletKubeconfig), kubeconfig, 0o600, 0o755); err != nil {
		return node{}, err
	}
	if err := kubelet.RemoveDropIn(r.root); err != nil {
		return node{}, err
	}
	if err := r.units.Reload(ctx); err != nil {
		return node{}, err
	}
	if err := r.restartKubelet(ctx, r.cluster); err != nil {
		return node{}, err
	}
	r.step("ready", "Waiting for the Node %s", r.cluster.node)
	n, err := awaitNode(ctx, r.cluster)
	if err != nil && ctx.Err() == nil {
		// The lease shows that the certificate works, and ours may have expired.
		r.warn("%v", err)
		return n, nil
	}
	return n, err
}

// restoreProxy only warns if it fails: in an emergency, our kube-proxy does not work anyway.
func (r *reverting) restoreProxy(ctx context.Context, n node) {
	if n.Metadata.Labels[layout.KubeProxyLabel] == "" {
		r.unlabel(ctx, r.cluster) // for the annotation
		return
	}
	r.step("kube-proxy", "Moving kube-proxy back to kubeadm's DaemonSet")
	r.unlabel(ctx, r.cluster)
	if err := awaitProxy(ctx, r.cluster, restoreProxyTimeout, kubeadmProxy, ourProxy); err != nil {
		r.warn("%v. If the cluster lacks kubeadm's kube-proxy, `spirelet-server cluster remove --keep-guards` puts it back on every node", err)
	}
}

func (r *reverting) warnOfNoRenewal(ctx context.Context) {
	api, err := r.cluster.api()
	renewal, requestErr := kubeapi.DryRunCSR(r.cluster.node)
	if err != nil || requestErr != nil {
		return
	}
	if err := api.Do(ctx, renewal, nil); kubeapi.Code(err)/100 == 4 {
		r.warn("The kubelet will not be able to renew its certificate: %v; %s", err, kubeadmcert.EnforceHint)
	}
}
