package doctor

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/controlplane"
)

// credentialSet is what the node's outputs provide.
type credentialSet struct {
	byPath  map[string]config.Item
	secrets []config.Output
	// holdsPodFiles is set if a Secret holds some of the static pods' credentials.
	// It is then meant to hold them all.
	holdsPodFiles bool
}

func newCredentialSet(outputs []config.Output, files []controlplane.PodFile) credentialSet {
	s := credentialSet{byPath: map[string]config.Item{}}
	for _, output := range outputs {
		if output.Err != nil {
			continue
		}
		if output.Secret != nil {
			s.secrets = append(s.secrets, output)
		}
		for i, path := range output.Paths() {
			s.byPath[path] = output.Items[i]
		}
	}
	// A ca.crt does not count, since every TLS Secret has one.
	s.holdsPodFiles = slices.ContainsFunc(files, func(f controlplane.PodFile) bool { return f.HostPath != layout.ClusterCAFile && s.inSecret(f) })
	return s
}

// keyFor returns the key that stands for a file of kubeadm's: etcd-ca.crt for pki/etcd/ca.crt.
func keyFor(path string) string {
	if rest, inPKI := strings.CutPrefix(path, layout.PKIDir+"/"); inPKI {
		return strings.ReplaceAll(rest, "/", "-")
	}
	return filepath.Base(path)
}

// inSecret reports whether a Secret output has the file, or what is written to it.
func (s credentialSet) inSecret(file controlplane.PodFile) bool {
	written := s.byPath[file.HostPath]
	return slices.ContainsFunc(s.secrets, func(output config.Output) bool {
		return slices.ContainsFunc(output.Items, func(item config.Item) bool {
			if file.HostPath == "" {
				return output.Secret.Name == file.Secret && item.Name == file.Key
			}
			return item.Source == file.HostPath || item.Name == keyFor(file.HostPath) ||
				written.Identity != "" && item.Identity == written.Identity ||
				written.Content == config.CAFile && slices.Equal(item.CA, written.CA)
		})
	})
}

func (s credentialSet) renews(file controlplane.PodFile) bool {
	_, isOutput := s.byPath[file.HostPath]
	return isOutput || file.HostPath == layout.APIServerCAFile || config.Within(file.HostPath, layout.StateDir)
}

func (s credentialSet) judge(file controlplane.PodFile, certificates certset.Set) error {
	const remedy = "add the key %s to the Secret's set or copy in " + layout.ConfigFile
	item := s.byPath[file.HostPath]
	rotates := item.Identity != "" && (item.Content != config.Kubeconfig || item.CredentialMode == config.ModeEmbedded)
	switch {
	case file.Alone && rotates:
		return hint.Wrap(errors.New("is mounted by itself, so the pod never sees a new certificate"), "mount its folder")
	case file.Kind == controlplane.PluginFile || s.inSecret(file):
		return nil
	case file.Secret != "":
		err := hint.Wrap(fmt.Errorf("is in no Secret output: no output writes the key %s of the Secret %s", file.Key, file.Secret), remedy, file.Key)
		if !slices.ContainsFunc(s.secrets, func(o config.Output) bool { return o.Secret.Name == file.Secret }) {
			return warning(err)
		}
		return err
	case !s.holdsPodFiles || file.HostPath == "":
		return nil
	}
	err := hint.Wrap(errors.New("is in no Secret output"), remedy, keyFor(file.HostPath))
	if len(certificates) > 0 && !certificates[0].IsCA {
		return err
	}
	return warning(err) // CAs and signing keys may be kept elsewhere on purpose
}
