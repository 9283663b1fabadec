package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/registry"
)

// SetDatabase makes d the datastore from the server's next start, which copies
// the present entries into it if it lacks them. If something cannot be copied,
// it first calls confirm.
func SetDatabase(ctx context.Context, root layout.Root, d Database, confirm func(omitted []string) error) error {
	settings, err := Load(root)
	if err != nil {
		return err
	}
	if err := settings.RequireManagedSPIRE(); err != nil {
		return err
	}
	if config, err := os.ReadFile(root.Path(layout.ServerConfigFile)); err != nil {
		return err
	} else if !bytes.Contains(config, []byte("${"+databaseVariable+"}")) {
		return hint.Wrap(fmt.Errorf("%s names a datastore of its own", root.Path(layout.ServerConfigFile)),
			"there, set database_type to \"${%s}\" and connection_string to \"${%s}\"", databaseTypeVariable, databaseVariable)
	}
	roots, err := ReadRoots(root)
	if err != nil {
		return err
	}
	moves := d.url != settings.Database
	if moves && settings.Database == "" && (roots.Next != nil || roots.Old != nil) {
		return hint.Wrap(errors.New("the root is being replaced, and only this datastore knows how far that is"), "finish that first: see `spirelet-server ca status`")
	}
	d = d.or(storedDatabase(root, settings))
	if err := d.try(ctx, settings.TrustDomain, roots.Active); err != nil {
		return err
	}
	if moves {
		// The reason to move may be that the old PostgreSQL is lost. The mirror then restores its records.
		if err := stageEntries(ctx, root, settings, confirm); err != nil && (settings.Database == "" || !errors.Is(err, errNoExport)) {
			return err
		}
	}
	if err := d.saveFiles(root); err != nil {
		return err
	}
	settings.Database = d.url
	return settings.save(root)
}

var errNoExport = errors.New("the present datastore cannot be read")

func export(ctx context.Context, root layout.Root, s Settings) (entries registry.Snapshot, omitted []string, err error) {
	r, err := registry.Open(root, s.TrustDomain)
	if err != nil {
		return entries, nil, err
	}
	defer r.Close()
	if entries, omitted, err = r.Export(ctx); err != nil {
		return entries, nil, fmt.Errorf("%w: %w", errNoExport, err)
	}
	return entries, omitted, nil
}

func stageEntries(ctx context.Context, root layout.Root, s Settings, confirm func([]string) error) error {
	entries, omitted, err := export(ctx, root, s)
	if err == nil && len(omitted) > 0 {
		if err := confirm(omitted); err != nil {
			return err
		}
		entries, _, err = export(ctx, root, s) // entries may have changed while the operator was asked
	}
	if err != nil {
		return err
	}
	return registry.Stage(root, entries)
}
