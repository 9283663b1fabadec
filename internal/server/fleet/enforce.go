package fleet

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/policy"
)

var tokenUser = regexp.MustCompile(`^system:bootstrap:[a-z0-9]{6}$`)

// ExceptedUsers returns the Kubernetes users behind exceptions to enforce. Each
// is a node's name, or the user of one bootstrap token.
func ExceptedUsers(exceptions []string) ([]string, error) {
	users := make([]string, len(exceptions))
	for i, exception := range exceptions {
		if tokenUser.MatchString(exception) {
			users[i] = exception
			continue
		}
		name, err := policy.ParseName(strings.TrimPrefix(exception, identity.NodeUserPrefix))
		if err != nil {
			return nil, hint.Wrap(err, "an exception is a node's name, or system:bootstrap:ID with the first six characters of a token")
		}
		users[i] = identity.NodeUserPrefix + name
	}
	return users, nil
}

// CheckCanRenew returns an error if a Node that is not attested could no longer
// renew its certificate: it would work for up to a year, and then stop.
func (f *Fleet) CheckCanRenew(ctx context.Context, client *cluster.Client, excepted []string) error {
	names, err := client.Nodes(ctx)
	if err != nil {
		return err
	}
	nodes, err := f.Nodes(ctx)
	if err != nil {
		return err
	}
	p, err := f.policyInForce()
	if err != nil {
		return err
	}
	// A node that has gone back to kubeadm counts as attested for a while yet, but has lost the label.
	joined := names
	if p.Cluster.KubeProxy {
		if joined, err = client.LabelledNodes(ctx); err != nil {
			return err
		}
	}
	safe := map[string]bool{}
	for _, node := range nodes {
		safe[node.Name] = node.State == Attested && slices.Contains(joined, node.Name) || node.State == Revoked
	}
	unableToRenew := slices.DeleteFunc(names, func(name string) bool {
		return safe[name] || slices.Contains(excepted, identity.NodeUserPrefix+name)
	})
	if len(unableToRenew) == 0 {
		return nil
	}
	return hint.Wrap(fmt.Errorf("these Nodes are not attested, and could not renew their certificates: %s", strings.Join(unableToRenew, ", ")),
		"adopt them with `spirelet join`, name them with --except, or pass --force")
}
