//go:build lab && !leaderelection

package cluster

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
)

// lead renews a Lease until ctx ends, or until it has failed to for as long as
// leader election allows. client-go's own takes three minutes to compile, so it
// runs only with the tag leaderelection, in `make e2e`.
func lead(ctx context.Context, config *rest.Config, name string, started func()) error {
	config = rest.CopyConfig(config)
	config.Timeout = renewDeadline / 2
	leases := dynamic.NewForConfigOrDie(config).Resource(leaseResource).Namespace("default")
	for renewed, tick := time.Now(), time.Tick(retryPeriod); ctx.Err() == nil; <-tick {
		lease := fmt.Appendf(nil, `{"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": %[1]q},
			"spec": {"holderIdentity": %[1]q, "leaseDurationSeconds": %.0f, "renewTime": %q}}`,
			name, leaseDuration.Seconds(), time.Now().Format(metav1.RFC3339Micro))
		_, err := leases.Patch(ctx, name, types.ApplyPatchType, lease, metav1.PatchOptions{FieldManager: name})
		if time.Since(renewed) > renewDeadline {
			return fmt.Errorf("not renewed since %s: %w", renewed, err)
		}
		if err == nil {
			renewed = time.Now()
			started()
			started = func() {}
		}
	}
	return nil
}
