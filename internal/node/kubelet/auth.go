package kubelet

import (
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/process"
)

// Running returns the host's kubelet, if it runs.
func Running(root layout.Root) (process.Process, bool) {
	for _, p := range process.Find(root, "kubelet") {
		if _, isNode := process.Flag(p.Args, "kubeconfig"); isNode && !p.Contained {
			return p, true
		}
	}
	return process.Process{}, false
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

// ReadAuth returns the settings of a kubelet with this command line. As for the
// kubelet, flags beat the files in --config-dir, which beat --config.
func ReadAuth(root layout.Root, args []string) (Auth, error) {
	var settings struct {
		Authentication struct {
			X509 struct {
				ClientCAFile string `yaml:"clientCAFile"`
			}
		}
		Authorization struct{ Mode string }
	}
	var auth Auth
	merge := func(path string) error {
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if info, err := os.Stat(path); err == nil && info.ModTime().After(auth.Changed) {
			auth.Changed = info.ModTime()
		}
		return yaml.Unmarshal(data, &settings)
	}
	file, _ := process.Flag(args, "config")
	if file != "" {
		settings.Authorization.Mode = "Webhook" // the default only where there is a file
		if err := merge(root.Path(file)); err != nil {
			return Auth{}, err
		}
	}
	if dir, _ := process.Flag(args, "config-dir"); dir != "" {
		err := filepath.WalkDir(root.Path(dir), func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || filepath.Ext(path) != ".conf" {
				return err
			}
			return merge(path)
		})
		if err != nil {
			return Auth{}, err
		}
	}
	if auth.ClientCAFile = settings.Authentication.X509.ClientCAFile; auth.ClientCAFile != "" && !filepath.IsAbs(auth.ClientCAFile) {
		auth.ClientCAFile = filepath.Join(filepath.Dir(file), auth.ClientCAFile)
	}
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
