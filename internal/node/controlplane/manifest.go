package controlplane

import (
	"bytes"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/process"
	"github.com/spirelet/spirelet/internal/node/restart"
)

const authorizationFlag = "authorization-config"

// ReadManifest returns the API server's manifest. The result has no arguments if the file is missing or unreadable.
func ReadManifest(root layout.Root) Component {
	apiServer, _ := ReadComponent(root, layout.APIServerManifest)
	return apiServer
}

// RunningAPIServer returns the zero Process if none runs.
func RunningAPIServer(root layout.Root) (process.Process, error) {
	found, err := process.Find(root, apiServerProgram)
	return restart.Oldest(found), err
}

// AtAPIServer returns a client that calls this API server directly, and not through a load balancer.
func AtAPIServer(api *kubeapi.Client, p process.Process) *kubeapi.Client {
	return api.At(localAddress(p.Args))
}

// ManifestUsesAuthorizationFile reports whether the API server's manifest names our authorization file.
func ManifestUsesAuthorizationFile(root layout.Root) bool {
	manifest, err := plainfile.Read(root.Path(layout.APIServerManifest))
	return err == nil && bytes.Contains(manifest, []byte(layout.AuthorizationFile))
}

// UsesAuthorizationFile also covers an API server that is no static pod, while it runs.
func UsesAuthorizationFile(root layout.Root) bool {
	if root.Has(layout.APIServerManifest) {
		return ManifestUsesAuthorizationFile(root)
	}
	running, _ := RunningAPIServer(root)
	return onAuthorizationFile(running)
}

func onAuthorizationFile(p process.Process) bool {
	file, _ := process.Flag(p.Args, authorizationFlag)
	return file == layout.AuthorizationFile
}
