package fleet

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/denial"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// publishTimeout keeps a silent cluster from holding up a command that holds the policy's lock.
const publishTimeout = 10 * time.Second

// saveAndPublish saves a change of the deny list on this server's disk, and publishes it. A failure is only a warning,
// since the server and the sync do the same by themselves. It writes only to a cluster that has a list of ours.
func (f *Fleet) saveAndPublish(ctx context.Context) {
	if err := registry.SaveRecords(ctx, f.root, f.registry); err != nil {
		f.Warn("%v", err)
	}
	ctx, cancel := context.WithTimeout(ctx, publishTimeout)
	defer cancel()
	if client, err := cluster.Connect(f.kubeconfig); err == nil && denial.HasOurList(ctx, f.registry, client) {
		if _, err := denial.PublishDenials(ctx, f.registry, client); err != nil {
			f.Warn("the deny list is left for the sync to publish: %v", err)
		}
	}
}

// changeAndPublish makes a change, and returns once the cluster no longer denies the names that it releases.
// It needs the cluster only if there are such names: a machine must not get one that it cannot use.
func (f *Fleet) changeAndPublish(ctx context.Context, released []string, change func() error) error {
	if len(released) == 0 {
		if err := change(); err != nil {
			return err
		}
		f.saveAndPublish(ctx)
		return nil
	}
	client, err := cluster.Connect(f.kubeconfig)
	if err == nil {
		err = denial.Import(ctx, f.registry, client) // first, since a later import would undo the change
	}
	if err != nil {
		return fmt.Errorf("the name %s is still reserved: %w", strings.Join(released, ", "), err)
	}
	if err := change(); err != nil {
		return err
	}
	if err := registry.SaveRecords(ctx, f.root, f.registry); err != nil {
		f.Warn("%v", err) // the server saves its copy within a minute, and an older one lets no machine in
	}
	if _, err = denial.PublishDenials(ctx, f.registry, client); err == nil {
		for _, name := range released {
			err = errors.Join(err, client.AwaitName(ctx, name, false))
		}
	}
	if err != nil {
		return hint.Wrap(fmt.Errorf("the cluster still denies %s: %w", strings.Join(released, ", "), err), "the sync lifts that, and so does `spirelet-server cluster apply`")
	}
	return nil
}

func (f *Fleet) publish(ctx context.Context, client *cluster.Client) error {
	changed, err := denial.Publish(ctx, f.registry, client, nil)
	for _, object := range changed {
		f.Report("updated %s", object)
	}
	if err != nil {
		return err
	}
	return registry.SaveRecords(ctx, f.root, f.registry)
}
