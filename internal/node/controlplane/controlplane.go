// Package controlplane handles what only a control-plane host has: the CA file by
// which its API server trusts SPIRE, the restarts of that server and of etcd, the credential
// files of its static pods, and the client certificates of etcd.
package controlplane

import (
	"bytes"
	"slices"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
)

const (
	apiServerProgram = "kube-apiserver"
	etcdProgram      = "etcd"
)

// The API server's flags that name our CA file. It reloads only the first.
const (
	clientCAFlag  = "client-ca-file"
	kubeletCAFlag = "kubelet-certificate-authority"
)

// IsHost reports whether this is a control-plane host: it has an API server's
// manifest or the cluster CA's key.
func IsHost(root layout.Root) bool {
	return root.Has(layout.APIServerManifest) || root.Has(layout.ClusterCAKeyFile)
}

// IsHostOrPrepared is also true once `control-plane prepare` has run here, which
// may be before kubeadm has, or for an API server that is no static pod.
func IsHostOrPrepared(root layout.Root) bool {
	return IsHost(root) || root.Has(layout.APIServerCAFile)
}

// ManifestUsesCAFile reports whether the API server's manifest has our file as its client CA.
func ManifestUsesCAFile(root layout.Root) bool {
	manifest, err := plainfile.Read(root.Path(layout.APIServerManifest))
	return err == nil && bytes.Contains(manifest, []byte("--"+clientCAFlag+"="+layout.APIServerCAFile))
}

// ManifestLacksCAFile reports whether the API server has a manifest that does not use our file.
func ManifestLacksCAFile(root layout.Root) bool {
	return root.Has(layout.APIServerManifest) && !ManifestUsesCAFile(root)
}

// APIServerOnCAFile reports whether the host has an API server with our file as its
// client CA, running or only in a manifest. If none runs, the Process is zero.
func APIServerOnCAFile(root layout.Root) (process.Process, bool, error) {
	running, err := findAPIServer(root, clientCAFlag)
	return running, running.PID != 0 || ManifestUsesCAFile(root), err
}

// findAPIServer returns the running API server if one of these flags names our file.
func findAPIServer(root layout.Root, flags ...string) (process.Process, error) {
	if !root.Has(layout.APIServerCAFile) {
		return process.Process{}, nil // spares workers the search
	}
	found, err := process.Find(root, apiServerProgram)
	return restart.Oldest(slices.DeleteFunc(found, func(p process.Process) bool {
		return !slices.ContainsFunc(flags, func(flag string) bool {
			value, _ := process.Flag(p.Args, flag)
			return value == layout.APIServerCAFile
		})
	})), err
}
