// Package kubelet knows the kubelet on this node: its kubeconfig, the
// certificate that it serves, and when it needs a restart.
package kubelet

import (
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/config"
	"github.com/spirelet/spirelet/internal/hint"
	"github.com/spirelet/spirelet/internal/identity"
	"github.com/spirelet/spirelet/internal/kubeconfig"
	"github.com/spirelet/spirelet/internal/layout"
	"github.com/spirelet/spirelet/internal/state"
)

// fileModeFloor gives client-go, which looks at files every five minutes, time
// to notice a certificate that is renewed at half life.
const fileModeFloor = 15 * time.Minute

// CheckMode returns an error if the granted lifetimes are too short for the mode.
func CheckMode(mode config.CredentialMode, granted state.State) error {
	if lifetime := granted.Lifetime(identity.KubeletClient); mode == config.ModeFile && lifetime < fileModeFloor {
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
	c := kubeconfig.Config{Server: server, CAFile: caFile, CredentialFile: credentialFile}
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
	Token                     string
	// Ours is set if the kubeconfig uses spirelet's credential, in Mode.
	Ours bool
	Mode config.CredentialMode
}

type kubeconfigEntry struct {
	Name    string
	Context struct{ Cluster, User string }
	Cluster struct {
		Server string
		CAFile string `yaml:"certificate-authority"`
		CAData string `yaml:"certificate-authority-data"`
	}
	User struct {
		CertFile string `yaml:"client-certificate"`
		CertData string `yaml:"client-certificate-data"`
		KeyFile  string `yaml:"client-key"`
		KeyData  string `yaml:"client-key-data"`
		Token    string
		Exec     struct{ Args []string }
	}
}

// ReadKubeconfig reads the current context of a kubeconfig.
func ReadKubeconfig(path string) (Conf, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Conf{}, err
	}
	var file struct {
		Current                   string `yaml:"current-context"`
		Contexts, Clusters, Users []kubeconfigEntry
	}
	if err := yaml.Unmarshal(data, &file); err != nil {
		return Conf{}, fmt.Errorf("%s: %w", path, err)
	}
	current := named(file.Contexts, file.Current).Context
	cluster, user := named(file.Clusters, current.Cluster).Cluster, named(file.Users, current.User).User
	if cluster.Server == "" {
		return Conf{}, fmt.Errorf("%s names no API server", path)
	}
	conf := Conf{Server: cluster.Server, Token: user.Token}
	if slices.Contains(user.Exec.Args, layout.KubeletClientFile) {
		conf.Ours, conf.Mode = true, config.ModeExec
	} else if user.CertFile == layout.KubeletClientFile {
		conf.Ours, conf.Mode = true, config.ModeFile
	}
	if conf.CA, err = embeddedOrNamed(path, cluster.CAData, cluster.CAFile); err != nil {
		return Conf{}, err
	}
	if conf.ClientCert, err = embeddedOrNamed(path, user.CertData, user.CertFile); err != nil {
		return Conf{}, err
	}
	if conf.ClientKey, err = embeddedOrNamed(path, user.KeyData, user.KeyFile); err != nil {
		return Conf{}, err
	}
	return conf, nil
}

func named(entries []kubeconfigEntry, name string) kubeconfigEntry {
	for _, entry := range entries {
		if entry.Name == name {
			return entry
		}
	}
	return kubeconfigEntry{}
}

func embeddedOrNamed(kubeconfigPath, embedded, file string) ([]byte, error) {
	if embedded != "" {
		data, err := base64.StdEncoding.DecodeString(embedded)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", kubeconfigPath, err)
		}
		return data, nil
	}
	if file == "" {
		return nil, nil
	}
	if !filepath.IsAbs(file) {
		file = filepath.Join(filepath.Dir(kubeconfigPath), file)
	}
	data, err := os.ReadFile(file)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return data, err
}
