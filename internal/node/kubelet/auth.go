package kubelet

import (
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
)

// Running returns the host's kubelet, if it is known to run.
func Running(root layout.Root) (process.Process, bool) {
	p, _ := process.Kubelet(root)
	if _, isNode := process.Flag(p.Args, "kubeconfig"); !isNode {
		return process.Process{}, false
	}
	return p, true
}

// Auth is how the operator has set the kubelet to treat its clients.
type Auth struct {
	// ClientCAFile is the file that it would use without our drop-in, or "".
	ClientCAFile string
	// Webhook says that it asks the API server what a client may do. Otherwise
	// whoever authenticates may run commands in every pod.
	Webhook bool
	// Changed is when its configuration files were last written.
	Changed time.Time
}

// ReadAuth returns the settings of a kubelet with this command line. Its flags beat its files.
func ReadAuth(root layout.Root, args []string) (Auth, error) {
	var settings struct {
		Authentication struct {
			X509 struct {
				ClientCAFile string `yaml:"clientCAFile"`
			}
		}
		Authorization struct{ Mode string }
	}
	if file, _ := process.Flag(args, "config"); file != "" {
		settings.Authorization.Mode = "Webhook" // the default only where there is a file
	}
	changed, err := process.ReadKubeletConfig(root, args, &settings)
	if err != nil {
		return Auth{}, err
	}
	auth := Auth{Changed: changed, ClientCAFile: process.KubeletConfigPath(args, settings.Authentication.X509.ClientCAFile)}
	for _, value := range process.FlagValues(args, ClientCAFlag) {
		if value != layout.KubeletClientCAFile {
			auth.ClientCAFile = value
		}
	}
	if mode, set := process.Flag(args, "authorization-mode"); set {
		settings.Authorization.Mode = mode
	}
	auth.Webhook = settings.Authorization.Mode == "Webhook"
	return auth, nil
}
