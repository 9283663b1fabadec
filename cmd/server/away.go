package main

import (
	"errors"
	"io/fs"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/fleetapi"
	"github.com/spirelet/spirelet/internal/server/host"
)

// awayFromServer returns a client if this user has no server on this host, and so
// must go through the cluster's resources. With a server it returns neither a client nor an error.
func (c *common) awayFromServer() (*cluster.Client, error) {
	_, noServer := host.Load(layout.RootFromEnv())
	if !errors.Is(noServer, fs.ErrNotExist) && !errors.Is(noServer, fs.ErrPermission) {
		return nil, nil
	}
	client, err := cluster.Connect(c.kubeconfig)
	if errors.Is(err, cluster.ErrNoKubeconfig) {
		return nil, hint.Wrap(errors.Join(noServer, err), "pass --kubeconfig FILE, or run this as root on the server host, after `spirelet-server init`")
	}
	return client, err
}

// revokeThroughCluster asks for all the revocations before it follows any, so that they share their restarts.
func (c *common) revokeThroughCluster(cmd *cobra.Command, client *cluster.Client, names []string, request fleet.Revocation) error {
	if request.Force {
		return errors.New("--force works only as root on a server host")
	}
	console := c.console(cmd)
	var asked []fleetapi.Meta
	var faults []error
	for _, name := range names {
		if revocation, err := console.RequestRevocation(cmd.Context(), client, name, request.Reason); err != nil {
			faults = append(faults, err)
		} else {
			asked = append(asked, revocation)
		}
	}
	for _, revocation := range asked {
		faults = append(faults, console.FollowRevocation(cmd.Context(), client, revocation))
	}
	return errors.Join(faults...)
}

// onServer is false only on a host that has never been set up as a server.
func onServer() bool {
	_, err := host.Load(layout.RootFromEnv())
	return !errors.Is(err, fs.ErrNotExist)
}
