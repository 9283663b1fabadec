package kubelet

import (
	"errors"
	"fmt"
	"io/fs"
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

// MaintainKubeconfig restores a damaged kubelet.conf, and updates ours when the mode
// changes or the endpoint moves from one URL to another. It never creates the
// file, which would undo a `kubeadm reset`.
func MaintainKubeconfig(root layout.Root, mode config.CredentialMode, from, to string) error {
	path := root.Path(layout.KubeletKubeconfig)
	conf, err := ReadKubeconfig(path)
	if !HasDropIn(root) || errors.Is(err, fs.ErrNotExist) || err == nil && !conf.Ours {
		return nil
	}
	if _, unreadable := errors.AsType[*fs.PathError](err); unreadable {
		return err
	}
	server := conf.Server
	if err != nil || server == from || from != "" && from != to && !onThisHost(server) {
		server = to
	}
	if server == conf.Server && mode == conf.Mode {
		return nil
	}
	return atomicfile.Write(path, Kubeconfig(server, mode), 0o600)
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
