package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/fleet"
	"github.com/spirelet/spirelet/internal/server/kubeadmconfig"
)

// adoption is one run of adopt.
type adoption struct {
	common
	cmd                             *cobra.Command
	finish, dryRun                  bool
	trustDomain, address, apiServer string
	inventory, patches              string
	ttl                             yamlfile.Duration
	except                          []string

	client  *cluster.Client
	running *kubeadmconfig.Running
}

func adoptCommand() *cobra.Command {
	var a adoption
	cmd := &cobra.Command{
		Use:   "adopt [--finish]",
		Short: "Begin or finish moving a running cluster to spirelet",
		Long: `  spirelet-server adopt --address spire.example:8081 --enroll inventory.csv
  spirelet-server adopt --finish

The first starts a server on this host, unless there is one, installs spirelet's
objects in the cluster, adds its settings to the configuration that kubeadm has
stored there, and prints the join line. It restarts nothing, and asks before it
shortens service account tokens. Then run the line on every host, the
control-plane hosts first: there it also restarts the API server.

Until --finish, tokens still join nodes. It checks that every node is adopted,
has the API servers verify kubelets, one at a time, and runs "enforce".

Both can be run again.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			a.cmd = cmd
			if a.client, err = cluster.Connect(a.kubeconfig); err != nil {
				return err
			}
			if a.running, err = kubeadmconfig.ReadRunning(cmd.Context(), a.client); err != nil {
				return hint.Wrap(err, "adopt needs an administrator's kubeconfig of a cluster that kubeadm made; for a new cluster, see `spirelet init --help`")
			}
			if err := a.running.CheckStorable(); err != nil {
				return err
			}
			if a.finish {
				return a.runFinish(cmd.Context())
			}
			return a.runStart(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&a.finish, "finish", false, "verify kubelets and turn off token joins, once every node is adopted")
	flags.BoolVar(&a.dryRun, "dry-run", false, "check, and say what would be done, but change nothing")
	flags.StringVar(&a.trustDomain, "trust-domain", "", "a new server's trust domain: a `name` that cannot change later (default: the endpoint's host name)")
	flags.StringVar(&a.address, "address", "", "`HOST:PORT` at which nodes reach a new server (default: this host's address, port 8081)")
	flags.StringVar(&a.apiServer, "api-server", "", "`URL` at which nodes reach the cluster, for a new server (default: kubeadm's controlPlaneEndpoint)")
	flags.Var(&a.ttl, "ttl", "a new server's lifetime of client certificates, which also caps tokens")
	flags.StringVar(&a.inventory, "enroll", "", "CSV `file` of machines to enrol, as for \"enroll --from\"")
	flags.StringVar(&a.patches, "patches", "", "the `folder` that you give to kubeadm's --patches")
	flags.StringSliceVar(&a.except, "except", nil, "`names` of nodes to go ahead without; after --finish they renew kubeadm's certificates, and lose logs and exec")
	a.addKubeconfig(cmd)
	a.addYes(cmd)
	for _, name := range []string{"trust-domain", "address", "api-server", "ttl", "enroll"} {
		cmd.MarkFlagsMutuallyExclusive(name, "finish")
	}
	return cmd
}

// runStart changes nothing before every check has passed and the question is answered.
func (a *adoption) runStart(ctx context.Context) error {
	console := a.console(a.cmd)
	server, err := a.planServer(ctx)
	if err != nil {
		return err
	}
	options, err := a.options(server.kubeProxy, server.lifetime)
	if err != nil {
		return err
	}
	// The join line edits each manifest in place, so edits by hand stay for now. Only the next `kubeadm upgrade` can drop them.
	options.ForUpgrade = true
	err = a.running.CarryOver(ctx, options, a.except)
	if lost, ok := errors.AsType[*kubeadmconfig.EditsLostError](err); ok {
		for _, edit := range lost.Edits {
			console.Warn("the adoption keeps this, but the next `kubeadm upgrade` will not: %s", edit)
		}
	} else if err != nil {
		return err
	}
	options.VerifyKubelets = a.running.Config.VerifiesKubelets()
	edited, err := a.edit(ctx, options)
	if err != nil {
		return err
	}
	console.Report("adopting the cluster at %s, with the server at %s and the trust domain %s", server.apiServer, server.address, server.trustDomain)
	if a.dryRun {
		console.Confirm = func(string) error { return nil }
	}
	if err := a.running.ConfirmTokenCap(ctx, console.Report, console.Confirm); err != nil {
		return err
	}
	if a.dryRun {
		console.Report("would start the server, run `cluster apply`, and store this in the ConfigMap kube-system/kubeadm-config:")
		_, err := a.cmd.OutOrStdout().Write(edited)
		return err
	}

	if err := a.startServer(ctx, server); err != nil {
		return err
	}
	if a.inventory != "" {
		if err := a.runStep(ctx, a.cmd.OutOrStdout(), "enroll", "--from", a.inventory); err != nil {
			return err
		}
	}
	// The guard against CSRs must be in force before any API server is told to trust the root.
	if err := a.runStep(ctx, a.cmd.OutOrStdout(), "cluster", "apply", "--kubeconfig", a.kubeconfig); err != nil {
		return err
	}
	if err := a.store(ctx, edited); err != nil {
		return err
	}
	return a.printNextSteps(ctx)
}

func (a *adoption) runFinish(ctx context.Context) error {
	console := a.console(a.cmd)
	if !a.running.Config.HasOurSettings() {
		return hint.Wrap(errors.New("the cluster's kubeadm configuration lacks spirelet's settings"), "begin with `spirelet-server adopt`")
	}
	users, err := fleet.ExceptedUsers(a.except)
	if err != nil {
		return err
	}
	if err := a.withFleet(a.cmd, func(f *fleet.Fleet) error { return f.CheckCanRenew(ctx, a.client, users) }); err != nil {
		return withAdoptionHint(err, "--force")
	}
	p, err := policyInForce(layout.RootFromEnv())
	if p == nil {
		return err
	}
	// With no lifetime, the cap stays the one that was asked about, and that the hosts have.
	options, err := a.options(p.Cluster.KubeProxy, 0)
	if err != nil {
		return err
	}
	options.VerifyKubelets = true
	edited, err := a.edit(ctx, options)
	if err != nil {
		return withAdoptionHint(err, "--verify-kubelets")
	}
	hosts, err := a.client.ControlPlaneNodes(ctx)
	if err != nil {
		return err
	}
	hosts = slices.DeleteFunc(hosts, func(name string) bool { return slices.Contains(a.except, name) })
	if a.dryRun {
		console.Report("every node is adopted or excepted; would have the API servers on %s verify kubelets, and run `enforce`", strings.Join(hosts, ", "))
		return nil
	}

	if err := a.store(ctx, edited); err != nil {
		return err
	}
	console.Report("waiting for the API servers on %s; each that does not verify kubelets yet restarts, one at a time", strings.Join(hosts, ", "))
	if err := a.client.VerifyKubelets(ctx, hosts, console.Report); err != nil {
		return err
	}
	args := []string{"enforce", "--kubeconfig", a.kubeconfig}
	if len(a.except) > 0 {
		args = append(args, "--except", strings.Join(a.except, ","))
	}
	if err := a.runStep(ctx, a.cmd.OutOrStdout(), args...); err != nil {
		return err
	}
	console.Report("the adoption is finished")
	return nil
}

// withAdoptionHint replaces advice that names a flag of one of the separate commands.
func withAdoptionHint(err error, flag string) error {
	if !strings.Contains(hint.Of(err), flag) {
		return err
	}
	return hint.Wrap(err, "nothing was changed. Run the join line on each of them, or go ahead without them with --except NAME")
}

func (a *adoption) options(kubeProxy bool, lifetime time.Duration) (o kubeadmconfig.Options, err error) {
	o.KubeProxy, o.ClientLifetime = kubeProxy, lifetime
	if a.patches != "" {
		if o.Patches, err = kubeadmconfig.ReadPatches(a.patches); err != nil {
			return o, fmt.Errorf("--patches: %w", err)
		}
	}
	return o, nil
}

func (a *adoption) edit(ctx context.Context, o kubeadmconfig.Options) ([]byte, error) {
	if err := a.running.Check(ctx, o, a.except); err != nil {
		return nil, err
	}
	edited, notes, err := a.running.Config.Edit(o)
	for _, note := range notes {
		lines(a.cmd.ErrOrStderr(), "note: ")("%s", note)
	}
	return edited, err
}

func (a *adoption) store(ctx context.Context, edited []byte) error {
	changed, err := a.running.Store(ctx, edited)
	if changed && err == nil {
		a.console(a.cmd).Report("stored the settings in the ConfigMap kube-system/kubeadm-config, so `kubeadm upgrade` keeps them")
	}
	return err
}

// runStep runs another of this program's commands.
func (a *adoption) runStep(ctx context.Context, out io.Writer, args ...string) error {
	root := rootCommand()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetArgs(args)
	root.SetIn(a.cmd.InOrStdin())
	root.SetOut(out)
	root.SetErr(a.cmd.ErrOrStderr())
	return root.ExecuteContext(ctx)
}
