//go:build lab

package cluster

import (
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
)

func TestTheLoserOfARaceToCreateADenyListDoesNotEmptyIt(t *testing.T) {
	c, err := Connect(kubetest.Start(t, kubetest.Options{}).AdminFile)
	if err != nil {
		t.Fatal(err)
	}
	if err := c.Deny(t.Context(), "n1", identity.Machine{}); err != nil {
		t.Fatal(err)
	}
	for _, policy := range denyPolicies {
		if _, err := c.createDenyList(t.Context(), policy); !apierrors.IsConflict(err) {
			t.Errorf("%s: got %v, want a conflict", policy, err)
		}
	}
}
