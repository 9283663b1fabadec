// Package initcluster is `spirelet init`: it makes a cluster on its first host by running kubeadm,
// spirelet-server and the join line, as an operator would. A journal lets a later run finish the work.
package initcluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gofrs/flock"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/initcluster/initconfig"
	"github.com/spirelet/spirelet/internal/node/proxyenv"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
)

const lockFile = layout.RunDir + "/init.lock"

// Options are the settings of init.
type Options struct {
	File  initconfig.File
	Flags initconfig.Flags
	// Server is the SPIRE server, as far as the operator named it. If it has pins, it runs on another host and every field
	// is set.
	Server serverconn.Target
	// Evidence overrides the configuration's, unless it is empty.
	Evidence string
	// Wait keeps trying until a server elsewhere admits this machine.
	Wait   bool
	DryRun bool
	// Spirelet runs one of this program's own commands.
	Spirelet func(ctx context.Context, out io.Writer, args ...string) error
}

// maker is one run of init.
type maker struct {
	Options
	root layout.Root
	out  io.Writer
	// workDir holds the files that the programs read.
	workDir    string
	serverPath string
	// environment is the shell's. kubeadm puts its proxy variables into the manifests.
	environment []string
	journal     journal
	warned      []string

	settings config.Config
	// ek is zero on a cloud VM, and vm elsewhere.
	ek identity.Digest
	vm hostkey.Identity
	// named is set if the operator chose the node's name. Otherwise the server's name for it counts.
	named     bool
	kubeProxy bool
	// lifetime is that of the granted client certificate, which caps tokens.
	lifetime time.Duration
	// elsewhere is set if the SPIRE server is on another host. Otherwise local describes the one on this host, if there is
	// one yet.
	elsewhere bool
	local     localServer
	// resolved is kubeadm's reading of the configuration.
	resolved initconfig.Resolved
}

// step is a piece of work that can be run again. Its name may be matched by scripts.
type step struct {
	name, what string
	// until is the last stage in which it runs.
	until stage
	do    func(context.Context) error
}

// Init makes the cluster, or finishes the one that an earlier run began, and reports each step to out.
func Init(ctx context.Context, root layout.Root, out io.Writer, options Options) (err error) {
	m := &maker{Options: options, root: root, out: out, environment: os.Environ(), elsewhere: len(options.Server.Pins) > 0}
	if err := proxyenv.FollowKubeletFromShell(ctx, root); err != nil {
		return err
	}
	if m.workDir, err = os.MkdirTemp(root.Path(filepath.Dir(layout.RunDir)), "spirelet-init-"); err != nil {
		return hint.Wrap(err, "run this as root")
	}
	defer func() { err = errors.Join(err, os.RemoveAll(m.workDir)) }()
	if !m.DryRun {
		lock, err := acquire(root)
		if err != nil {
			return err
		}
		defer lock.Close()
	}
	if m.journal, err = readJournal(root); err != nil {
		return err
	}
	m.step("check", "Checking the configuration and this host")
	if err := m.check(ctx); err != nil {
		return err
	}
	if m.DryRun {
		return m.describe()
	}
	steps := m.plan()
	for _, s := range steps {
		m.step(s.name, "%s", s.what)
		if err := s.do(ctx); err != nil {
			if hint.Of(err) == "" {
				return hint.Wrap(err, "fix the cause, and run the same command again: it goes on from here")
			}
			return err
		}
	}
	if len(steps) == 0 {
		m.step("done", "init has made the cluster at %s already, and changed nothing", m.apiServer())
	} else {
		m.step("done", "The cluster runs at %s, and has no join token", m.apiServer())
	}
	return m.printNextSteps(ctx)
}

func acquire(root layout.Root) (*flock.Flock, error) {
	if err := os.MkdirAll(root.Path(layout.RunDir), 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(root.Path(lockFile))
	locked, err := lock.TryLock()
	if err == nil && !locked {
		err = hint.Wrap(errors.New("another spirelet init is running on this machine"), "wait for it to end; `fuser %s` names it", lockFile)
	}
	return lock, err
}

// plan returns the steps that are left. Steps that the server can refuse come before the cluster's certificates are
// made. The admission policy against CSRs comes before the first SVID.
func (m *maker) plan() []step {
	enrolling := "Enrolling this machine as the control-plane host " + m.Flags.NodeName
	if m.inCloud() {
		enrolling = "Approving this VM's host key"
	}
	steps := []step{
		{"images", "Pulling the control plane's images", preparing, m.pullImages},
		{"ca", "Making the cluster CA", preparing, m.makeCA},
		{"server", fmt.Sprintf("Starting the SPIRE server at %s, for the trust domain %s", m.Server.Address, m.Server.TrustDomain), running, m.startServer},
		{"enroll", enrolling, starting, m.enroll},
		{"attest", "Proving which machine this is", starting, m.attest},
		{"prepare", "Writing the API server's CA and authorization files", starting, m.prepare},
		{"certificates", "Making the control plane's certificates", preparing, m.makeCertificates},
		{"kubeadm", "Running kubeadm init, for Kubernetes " + m.resolved.Version, starting, m.runKubeadm},
		{"guards", "Installing the admission policies and the RBAC", running, m.applyGuards},
		{"join", "Moving this host's kubelet to spirelet's certificates", running, m.join},
		{"enforce", "Turning off joins by token", running, m.enforce},
	}
	order := []stage{preparing, starting, running, finished}
	return slices.DeleteFunc(steps, func(s step) bool {
		return slices.Index(order, m.journal.Stage) > slices.Index(order, s.until) ||
			s.name == "images" && m.resolved.Skips("preflight") ||
			(s.name == "server" || s.name == "enroll") && m.elsewhere
	})
}

func (m *maker) describe() error {
	steps := m.plan()
	if len(steps) == 0 {
		m.step("dry-run", "init has made this cluster already, and would do nothing")
		return nil
	}
	m.step("dry-run", "Would do these steps:")
	for _, s := range steps {
		fmt.Fprintf(m.out, "    %-13s %s\n", s.name, cli.Printable(s.what))
	}
	if m.journal.Stage == running {
		return nil
	}
	text, err := os.ReadFile(m.configFile())
	m.step("dry-run", "Would run `kubeadm init` with:")
	fmt.Fprintf(m.out, "%s", text)
	return err
}

func (m *maker) printNextSteps(ctx context.Context) error {
	if err := m.readLine(ctx); err != nil {
		return err
	}
	where := "here"
	if m.elsewhere {
		where = "on the server"
	}
	enrol := `To add a machine, run "spirelet identity" there, and enrol it ` + where + ":\n  spirelet-server enroll NAME --ek HASH --address IP"
	controlPlane := "add --control-plane to both"
	if m.inCloud() {
		enrol, controlPlane = "To add a VM, start it in a pool of the server's policy.", "use "+poolAdvice+", and add --control-plane"
	}
	fmt.Fprintf(m.out, `
To use it, and to install a network plugin:
  export KUBECONFIG=%s

%s
Then run this line there. It is the same for every machine, and holds no secret:
  %s
`, layout.AdminKubeconfig, enrol, m.Server.JoinLine())
	if m.resolved.ControlPlaneEndpoint != "" {
		fmt.Fprintf(m.out, "For a control-plane host, %s.\n", controlPlane)
	}
	return nil
}

func (m *maker) step(name, format string, args ...any) {
	cli.Step(m.out, name, format, args...)
}

func (m *maker) warn(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(m.warned, text) {
		m.warned = append(m.warned, text)
		m.step("warning", "%s", text)
	}
}

func (m *maker) apiServer() string { return "https://" + m.resolved.Endpoint() }

func (m *maker) inCloud() bool { return m.ek == identity.Digest{} }
