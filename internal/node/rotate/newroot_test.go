package rotate_test

import (
	"errors"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/node/status"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/workload"
)

func TestAServingCertificateWaitsUntilTheAPIServerHasAcceptedItsRoot(t *testing.T) {
	simulate(t, func(w *world) {
		w.start()
		oldServing := w.ca.Node(node, serving, 2*lifetime)
		w.offer(w.ca.Node(node, client, lifetime), oldServing)
		w.pass(lifetime + time.Second)

		other := svidtest.NewCA(t)
		both := w.ca.Bundle()
		both.AddX509Authority(other.Root)
		newClient, newServing := other.Node(node, client, lifetime), other.Node(node, serving, lifetime)
		update := workload.Update{Credentials: []*workload.Credential{newClient, newServing}, Roots: both}
		// The expired client certificate is replaced untried. Neither that nor a restart shows that the API server has the root.
		for _, answer := range []error{errors.New("connection refused"), kubeapi.ErrRefused} {
			w.apiAnswers(answer)
			w.start()
			w.push(update)
			w.pass(time.Minute)
			w.wantOnDisk(client, newClient)
			w.wantOnDisk(serving, oldServing)
		}
		w.wantProblem(status.CodeAPIRefused)
		w.apiAnswers(nil)
		w.pass(2 * time.Minute)
		w.wantOnDisk(serving, newServing)
	})
}
