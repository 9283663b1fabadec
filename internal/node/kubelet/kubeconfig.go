package kubelet

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/node/state"
)

// fileModeFloor gives client-go, which looks at files every five minutes, time
// to notice a certificate that is renewed at half life.
const fileModeFloor = 15 * time.Minute

// CheckMode returns an error if the granted lifetimes are too short for the mode.
func CheckMode(mode config.CredentialMode, granted state.State) error {
	return CheckModeFor(identity.KubeletClient, mode, granted)
}

// CheckModeFor is CheckMode for the kubeconfig of any role.
func CheckModeFor(role identity.Role, mode config.CredentialMode, granted state.State) error {
	if lifetime := granted.Lifetime(role); mode == config.ModeFile && lifetime < fileModeFloor {
		return hint.Wrap(fmt.Errorf("credentialMode file needs a lifetime of at least %s, and the server grants %s", fileModeFloor, lifetime),
			"set credentialMode to exec in %s, or lengthen the lifetime in the policy", layout.ConfigFile)
	}
	return nil
}

// Kubeconfig returns our kubelet.conf.
func Kubeconfig(server string, mode config.CredentialMode) []byte {
	return render(server, mode, layout.KubeletCAFile, layout.KubeletClientFile)
}

// ProxyKubeconfig returns the kubeconfig of kube-proxy.
func ProxyKubeconfig(server string, mode config.CredentialMode) []byte {
	return render(server, mode, layout.KubeProxyCAFile, layout.KubeProxyClientFile)
}

func render(server string, mode config.CredentialMode, caFile, credentialFile string) []byte {
	c := kubeconfigfile.Config{Server: server, CAFile: caFile, CredentialFile: credentialFile}
	if mode == config.ModeExec {
		c.Command = layout.BinaryLink
	}
	return c.Marshal()
}

// Conf is what spirelet needs to know of a kubelet's kubeconfig.
type Conf struct {
	Server string
	// CA, ClientCert and ClientKey are PEM, whether the kubeconfig embeds them
	// or names files. They are nil if it has none or the file is gone.
	CA, ClientCert, ClientKey []byte
	// Ours is set if the kubeconfig uses spirelet's credential, in Mode.
	Ours bool
	Mode config.CredentialMode
}

// ReadKubeconfig reads the current context of a kubeconfig.
func ReadKubeconfig(path string) (Conf, error) {
	current, err := kubeconfigfile.Read(path)
	if err != nil {
		return Conf{}, err
	}
	conf := Conf{Server: current.Server}
	if current.PluginFile() == layout.KubeletClientFile {
		conf.Ours, conf.Mode = true, config.ModeExec
	} else if current.Cert.File == layout.KubeletClientFile {
		conf.Ours, conf.Mode = true, config.ModeFile
	}
	for dst, part := range map[*[]byte]kubeconfigfile.Part{&conf.CA: current.CA, &conf.ClientCert: current.Cert, &conf.ClientKey: current.Key} {
		if *dst, err = part.Load(); err != nil && !errors.Is(err, os.ErrNotExist) {
			return Conf{}, err
		}
	}
	return conf, nil
}

// Managed reports whether the kubelet is set up to run on our credentials.
// After `kubeadm reset`, or in the middle of a join or leave, it is not.
func Managed(root layout.Root) bool {
	conf, err := ReadKubeconfig(root.Path(layout.KubeletKubeconfig))
	return err == nil && conf.Ours && HasDropIn(root)
}

// WasReset reports whether `kubeadm reset` has run since the join. The loss of kubelet.conf
// alone must not count: the control plane's outputs would run out.
func WasReset(root layout.Root) bool {
	return HasDropIn(root) && !root.Has(layout.KubeletKubeconfig) && !root.Has(layout.KubeletConfigFile) && !root.Has(layout.JournalFile)
}

// writerGrace is how long a damaged kubelet.conf is left to whoever changed it. kubeadm
// empties the file before it writes it, and a slow disk can take seconds between the two.
const writerGrace = 15 * time.Second

// ConfKeeper restores a damaged kubelet.conf, and updates ours when the mode changes or
// the endpoint moves. It never creates the file, which would undo a `kubeadm reset`.
type ConfKeeper struct {
	Root layout.Root
	Log  *slog.Logger
	// Endpoint is the granted API server that the file was last kept for.
	Endpoint string
	// server is what the file named when it was last whole.
	server string
}

// Keep brings the file up to date for the granted endpoint.
func (k *ConfKeeper) Keep(mode config.CredentialMode, endpoint string) error {
	path := k.Root.Path(layout.KubeletKubeconfig)
	conf, err := ReadKubeconfig(path)
	if !HasDropIn(k.Root) || errors.Is(err, fs.ErrNotExist) || err == nil && !conf.Ours {
		k.Endpoint, k.server = endpoint, ""
		return nil
	}
	if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return err
	}
	reason := "the endpoint or the credential mode changed"
	if err == nil {
		k.server = conf.Server
	} else if info, statErr := os.Stat(path); statErr != nil || time.Since(info.ModTime()).Abs() < writerGrace {
		return nil //nolint:nilerr // somebody else is at work on the file
	} else {
		reason = "it was damaged"
	}
	server := k.server
	if server == "" || server == k.Endpoint || k.Endpoint != "" && k.Endpoint != endpoint && !onThisHost(server) {
		server = endpoint
	}
	if server != conf.Server || mode != conf.Mode {
		if err := atomicfile.Write(path, Kubeconfig(server, mode), 0o600); err != nil {
			return err
		}
		k.Log.Info("file rewritten", "path", path, "reason", reason, "server", server, "mode", mode)
	}
	k.Endpoint, k.server = endpoint, server
	return nil
}

// onThisHost recognises a control-plane node's own API server, and a node's own
// load balancer. Neither moves with the cluster's endpoint.
func onThisHost(server string) bool {
	parsed, err := url.Parse(server)
	if err != nil {
		return false
	}
	address, _ := netip.ParseAddr(parsed.Hostname())
	local, _ := serverconn.LocalAddresses()
	return parsed.Hostname() == "localhost" || address.IsLoopback() || slices.Contains(local, address)
}
