package kubeadmcert

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubelet"
)

const currentName = "kubelet-client-current.pem"

// Store puts the certificate where a kubelet with this --cert-dir looks for it.
func Store(root layout.Root, certDir string, cert PEM, now time.Time) error {
	path := root.Path(filepath.Join(certDir, "kubelet-client-"+now.Format("2006-01-02-15-04-05")+".pem"))
	if _, err := atomicfile.Ensure(path, cert, 0o600, 0o755); err != nil {
		return err
	}
	// The kubelet refuses to rotate a file that is not a link.
	return renameio.Symlink(path, root.Path(filepath.Join(certDir, currentName)))
}

// Kubeconfig returns the kubelet.conf that a kubelet writes after its bootstrap.
func Kubeconfig(server string, caPEM []byte, certDir string) []byte {
	return fmt.Appendf(nil, `apiVersion: v1
kind: Config
clusters:
- name: default-cluster
  cluster:
    certificate-authority-data: %s
    server: %q
contexts:
- name: default-context
  context:
    cluster: default-cluster
    namespace: default
    user: default-auth
current-context: default-context
users:
- name: default-auth
  user:
    client-certificate: %[3]q
    client-key: %[3]q
`, base64.StdEncoding.EncodeToString(caPEM), server, filepath.Join(certDir, currentName))
}

// Purge deletes the node's long-lived client certificates: those in certDir,
// and those in copies of kubelet.conf that lie beside it. It returns their paths.
func Purge(root layout.Root, certDir, node string) ([]string, error) {
	// First, while the files that they refer to can still be read.
	paths, err := matching(root.Path(filepath.Dir(layout.KubeletKubeconfig)), "*kubelet.conf*", func(path string) bool {
		if path == root.Path(layout.KubeletKubeconfig) {
			return false
		}
		if path == root.Path(layout.BootstrapConfig) {
			return true
		}
		conf, err := kubelet.ReadKubeconfig(path)
		if err != nil || conf.Ours {
			return false
		}
		name, _ := NodeName(conf.ClientCert)
		return name == node
	})
	if err != nil {
		return nil, err
	}
	stored, err := matching(root.Path(certDir), "*kubelet-client*", func(string) bool { return true })
	if err != nil {
		return nil, err
	}
	paths = append(paths, stored...)
	for _, path := range paths {
		err = errors.Join(err, os.Remove(path))
	}
	return paths, err
}

func matching(dir, pattern string, wanted func(path string) bool) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var paths []string
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if ok, _ := filepath.Match(pattern, entry.Name()); ok && !entry.IsDir() && wanted(path) {
			paths = append(paths, path)
		}
	}
	return paths, err
}
