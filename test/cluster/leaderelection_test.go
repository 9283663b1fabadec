//go:build lab && leaderelection

package cluster

import (
	"context"
	"errors"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// lead runs client-go's leader election, and returns when the lease is lost or ctx ends.
func lead(ctx context.Context, config *rest.Config, name string, started func()) error {
	lock, err := resourcelock.NewFromKubeconfig(resourcelock.LeasesResourceLock, "default", name, resourcelock.ResourceLockConfig{Identity: name}, config, renewDeadline)
	if err != nil {
		return err
	}
	leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
		Lock: lock, LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod, ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(context.Context) { started() }, OnStoppedLeading: func() {}},
	})
	return errors.New("leader election has ended")
}
