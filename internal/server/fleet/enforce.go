package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/audit"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// ExceptedUsers returns the Kubernetes users behind exceptions to enforce. Each
// is a node's name, or the user of one bootstrap token.
func ExceptedUsers(exceptions []string) ([]string, error) {
	users := make([]string, len(exceptions))
	for i, exception := range exceptions {
		if denial.TokenUser.MatchString(exception) {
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
	names, err := denial.OnKubeadm(ctx, f.registry, client)
	if err != nil {
		return err
	}
	unableToRenew := slices.DeleteFunc(names, func(name string) bool { return slices.Contains(excepted, identity.NodeUserPrefix+name) })
	if len(unableToRenew) == 0 {
		return nil
	}
	return hint.Wrap(fmt.Errorf("these Nodes are not attested, and could not renew their certificates: %s", strings.Join(unableToRenew, ", ")),
		"adopt them with `spirelet join`, name them with --except, or pass --force")
}

// Enforce ends kubeadm's kubelet certificates, and the requests for them, but for these users'.
func (f *Fleet) Enforce(ctx context.Context, client *cluster.Client, users []string) error {
	// The requests end first, so that no Node can join after the Nodes have been listed.
	if err := client.Enforce(ctx, users, f.Report); err != nil {
		return err
	}
	tolerated, err := denial.Enforce(ctx, f.registry, client, users, audit.Operator())
	if err == nil {
		err = f.publish(ctx, client)
	}
	if err != nil {
		return fmt.Errorf("left: copies of kubeadm's certificates may still work: %w", err)
	}
	if len(tolerated) > 0 {
		f.Warn("these Nodes keep kubeadm's certificates until those expire, and then stop: %s", strings.Join(tolerated, ", "))
	}
	if slices.ContainsFunc(users, denial.TokenUser.MatchString) {
		f.Warn("while a token is excepted, kubeadm's certificates work under every name that was not adopted or revoked")
	} else {
		f.Report("every other kubelet certificate of kubeadm's is denied")
	}
	return nil
}

// Unenforce undoes Enforce. With SPIRE down, it does all but change the signed list.
func (f *Fleet) Unenforce(ctx context.Context, client *cluster.Client) error {
	// The server first, or the sync would put the admission policy back.
	return errors.Join(f.BackOut(ctx, client), client.Unenforce(ctx, f.Report))
}

// BackOut is the server's part of Unenforce. It publishes the deny list only if the cluster has one of ours already.
func (f *Fleet) BackOut(ctx context.Context, client *cluster.Client) error {
	err := denial.Unenforce(ctx, f.registry, audit.Operator())
	if errors.Is(err, registry.ErrDown) {
		f.Warn("SPIRE is not running, so API servers go on denying kubeadm's certificates until it starts, or until you run `spirelet control-plane stop-denying` on their hosts")
		f.Warn("if SPIRE runs on another server, run `spirelet-server enforce --undo` there too")
		return nil
	}
	if err == nil && denial.HasOurList(ctx, f.registry, client) {
		_, err = denial.PublishDenials(ctx, f.registry, client)
	}
	if err != nil {
		return err
	}
	return registry.SaveRecords(ctx, f.root, f.registry)
}

// ApplyCluster is Client.Apply, and publishes the deny list. It enforces a new cluster.
func (f *Fleet) ApplyCluster(ctx context.Context, client *cluster.Client, o cluster.Options) error {
	// Before Apply, after which the cluster no longer looks new.
	if err := f.enforceIfNew(ctx, client); err != nil {
		return err
	}
	if err := client.Apply(ctx, o, f.Report); err != nil {
		return err
	}
	err := f.publish(ctx, client)
	if errors.Is(err, registry.ErrDown) {
		f.Warn("SPIRE is not running, so the deny list is left for the sync to publish")
		return nil
	}
	return err
}

func (f *Fleet) enforceIfNew(ctx context.Context, client *cluster.Client) error {
	// The file's time and not the certificate's, which is set back, and may be far older for a site's own CA.
	root, err := os.Stat(f.root.Path(layout.RootCertFile))
	if err != nil {
		return err
	}
	if isNew, err := client.IsNew(ctx, root.ModTime()); !isNew {
		return err
	}
	state, err := f.registry.ReadRecords(ctx)
	if err != nil {
		return fmt.Errorf("a new cluster is enforced from the start, which needs SPIRE: %w", err)
	}
	if state.Enforcement != nil && !state.Enforcement.On {
		return nil
	}
	hosts, err := denial.OnKubeadm(ctx, f.registry, client)
	if err != nil {
		return err
	}
	users, err := ExceptedUsers(hosts)
	if err == nil {
		_, err = denial.Enforce(ctx, f.registry, client, users, audit.Operator())
	}
	if err == nil {
		f.Report("this cluster is new, so nodes join only by attesting; `spirelet-server enforce --undo` allows tokens")
	}
	if err == nil && len(hosts) > 0 {
		f.Report("excepted until they are adopted: %s", strings.Join(hosts, ", "))
	}
	return err
}
