package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// reserved lists what no output may replace or add to: our own files, the keys
// of a cluster that cannot be made again, and what the system runs.
var reserved = []string{
	layout.ConfigDir, layout.StateDir, layout.RunDir, layout.ServerStateDir, layout.ServerRunDir,
	layout.KubeletKubeconfig, layout.BootstrapConfig, layout.KubeletConfigFile, layout.KubeletCertDir,
	layout.ClusterCAFile, layout.ClusterCAKeyFile, layout.APIServerCAFile, layout.ManifestDir,
	pki("sa.key"), pki("sa.pub"), pki("front-proxy-ca.key"), pki("front-proxy-ca.crt"), pki("etcd/ca.key"), pki("etcd/ca.crt"),
	"/etc/systemd", "/run/systemd", "/usr/lib/systemd", "/boot", "/dev", "/proc", "/sys",
}

// tooWide lists the folders that would leave little of the daemon's sandbox if it could write there.
var tooWide = []string{"/", "/etc", "/run", "/usr", "/usr/bin", "/usr/lib", "/usr/sbin", "/var", "/var/lib"}

func pki(name string) string { return filepath.Join(layout.PKIDir, name) }

// CheckOutputPath returns an error if no output may write the file at path.
func CheckOutputPath(path string) error {
	if folder := filepath.Dir(path); slices.Contains(tooWide, folder) {
		return fmt.Errorf("the daemon would need the right to write all of %s: give the output a folder of its own", folder)
	}
	for _, taken := range reserved {
		if path == taken {
			return fmt.Errorf("%s is reserved: no output may replace it", path)
		}
		if Within(path, taken) {
			return fmt.Errorf("no output may write in %s", taken)
		}
	}
	return nil
}

// Within reports whether path is folder, or lies in it. Both must be clean.
func Within(path, folder string) bool { return strings.HasPrefix(path+"/", folder+"/") }

// check finds the mistakes that no single key shows.
func (o Output) check() error {
	for i, item := range o.Items {
		switch {
		case slices.ContainsFunc(o.Items[:i], func(earlier Item) bool { return earlier.Name == item.Name }):
			return fmt.Errorf("it has %s twice", item.Name)
		case strings.HasPrefix(item.Name, "."):
			return fmt.Errorf("the name %s begins with a dot, as only temporary files do", item.Name)
		case item.Content == Kubeconfig && item.Identity == identity.KubeletServing:
			return fmt.Errorf("%s is not a client certificate", item.Identity)
		case item.Command != "" && item.CredentialMode != ModeExec:
			return errors.New("command means nothing unless credentialMode is exec")
		case item.Identity != "" && o.Mode&0o004 != 0:
			return fmt.Errorf("the mode %04o would let every user read a private key: set owner or group", o.Mode)
		}
		for _, source := range item.CA {
			if slices.Contains(o.Paths(), source) {
				return fmt.Errorf("it would read its CA from %s, which it writes", source)
			}
		}
	}
	for _, path := range o.Paths() {
		if err := CheckOutputPath(path); err != nil {
			return err
		}
	}
	switch r := o.Reload; {
	case r == nil:
	case r.Process != "" && o.Secret != nil:
		return errors.New("reload.process finds a process by the output's files on its command line, and a Secret output has no files")
	case r.OnlyCA && !slices.ContainsFunc(o.Items, func(item Item) bool { return item.CA != nil }):
		return errors.New("it has reload.when: ca, but holds no CA")
	}
	return nil
}

// conflicts returns an error, or nil, for each output. Of two with the same
// target neither is written: either might replace a working credential.
func conflicts(outputs []Output) []error {
	errs := make([]error, len(outputs))
	for i, output := range outputs {
		for j, other := range outputs {
			if target := output.sharedTarget(other); i != j && target != "" {
				errs[i] = fmt.Errorf("output %s writes %s too", other.Name, target)
			}
		}
	}
	return errs
}

// sharedTarget returns a file or Secret key that both outputs write, or "".
func (o Output) sharedTarget(other Output) string {
	for _, mine := range o.Paths() {
		for _, theirs := range other.Paths() {
			if Within(mine, theirs) || Within(theirs, mine) {
				return min(mine, theirs)
			}
		}
	}
	if o.Secret == nil || other.Secret == nil || o.Target() != other.Target() || o.Secret.Cluster != other.Secret.Cluster {
		return ""
	}
	for _, mine := range o.Items {
		if slices.ContainsFunc(other.Items, func(theirs Item) bool { return theirs.Name == mine.Name }) {
			return "the key " + mine.Name + " of the " + o.Target()
		}
	}
	return ""
}
