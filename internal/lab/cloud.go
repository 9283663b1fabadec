package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab/cloudfake"
	"github.com/spirelet/spirelet/internal/lab/clouds"
	"github.com/spirelet/spirelet/internal/server/cloud"
)

// Clouds are the kinds of cloud that the lab has.
var Clouds = cloud.Kinds()

const (
	fakes clouds.Client = stateDir + "/clouds.sock"
	// firstAPIPort is where, on ControlPlane, the first of Clouds has its API.
	firstAPIPort = 8171
	// CloudManagerUnit runs the clouds' controller manager.
	CloudManagerUnit = "lab-cloudmanager.service"
)

// OpenClouds starts the fake clouds, and gives the server on [ControlPlane] a
// pool in each of those named. If that host is a VM, it gets a control-plane pool. Call it once.
func (l *Lab) OpenClouds(ctx context.Context, kinds ...string) error {
	l.say("cp: adding pools in %v", kinds)
	if err := l.startFakes(ctx); err != nil {
		return err
	}
	cp, settings, pools, env := ControlPlane, "clouds:\n", "pools:\n", ""
	for _, kind := range kinds {
		port, dir := firstAPIPort+slices.Index(Clouds, kind), cp.path(machineDir, kind)
		if err := os.Mkdir(dir, 0o700); err != nil {
			return err
		}
		account, err := fakes.Open(clouds.Opening{Kind: kind, Socket: cp.socket(port), URL: fmt.Sprintf("https://127.0.0.1:%d", port), Dir: dir})
		if err != nil {
			return err
		}
		if _, err := cp.Run(ctx, "systemctl", "enable", "--now", forwarder(port)); err != nil {
			return err
		}
		scope := account.Scope
		settings += "  " + kind + ":\n" + renderSettings(account.Settings)
		members := fmt.Sprintf("cloud: %s, account: %q, region: %q, memberOf: %q", kind, scope.Account, scope.Region, scope.MemberOf)
		if cp.VM().Kind == kind {
			pools += fmt.Sprintf("  - {name: control-plane, %s, namePattern: %q, controlPlane: true, privileged: true}\n", members, cp.NodeName())
		}
		pools += fmt.Sprintf("  - {name: %s, %s, namePattern: %q}\n", kind, members, namePattern(kind))
		env += strings.Join(account.Env, "\n") + "\n"
	}
	inside := strings.NewReplacer(cp.path(machineDir), machineMount).Replace
	if err := cp.WriteFile(ctx, layout.ServerEnvironmentFile, inside(env), 0o600); err != nil {
		return err
	}
	// The server reads its environment only as it starts.
	_, err := cp.Pipe(ctx, strings.NewReader(inside(settings+pools)), "sh", "-ec",
		"cat >>"+layout.PolicyFile+"; spirelet-server policy check; systemctl restart "+layout.ServerUnit)
	return err
}

// StartCloudManager runs tools/cloudmanager on [ControlPlane], for the clouds that [Lab.OpenClouds]
// opened. It returns once that leads, so that a VM's join finds it.
func (l *Lab) StartCloudManager(ctx context.Context) error {
	built, err := l.build(ctx, "the cloud controller manager", "cloudmanager.sh")
	if err != nil {
		return err
	}
	l.say("cp: starting the cloud controller manager")
	cp, program := ControlPlane, "/usr/local/bin/cloudmanager"
	if err := cp.CopyFile(ctx, filepath.Join(built, "cloudmanager"), program); err != nil {
		return err
	}
	unit := "[Service]\nRestart=always\nExecStart=" + program + " " + strings.Join(clouds.ManagerFlags("/etc/kubernetes/admin.conf", machineMount+"/*"), " ") +
		"\n\n[Install]\nWantedBy=multi-user.target\n"
	if err := cp.WriteFile(ctx, layout.UnitDir+"/"+CloudManagerUnit, unit, 0o644); err != nil {
		return err
	}
	if _, err := cp.Shell(ctx, "systemctl daemon-reload; systemctl enable --now "+CloudManagerUnit); err != nil {
		return err
	}
	if _, err := Kubectl(ctx, "wait", "--for=create", "--timeout=1m", "--namespace=kube-system", "lease/cloud-controller-manager"); err != nil {
		journal, _ := cp.Journal(ctx, CloudManagerUnit, time.Time{})
		return fmt.Errorf("%w\n%s", err, lastLines(journal, 20))
	}
	return nil
}

func namePattern(kind string) string {
	if kind == cloud.AWS {
		return "i-*"
	}
	return "node*"
}

func renderSettings(s cloud.Settings) (text string) {
	for _, setting := range [][2]string{
		{"partition", s.Partition}, {"apiEndpoint", s.APIEndpoint}, {"proofEndpoint", s.ProofEndpoint},
		{"loginEndpoint", s.LoginEndpoint}, {"tlsCAFile", s.TLSCAFile}, {"signerCAFile", s.SignerCAFile},
	} {
		if setting[1] != "" {
			text += fmt.Sprintf("    %s: %q\n", setting[0], setting[1])
		}
	}
	return text
}

// startFakes puts their process in cgroups like a host's, where [Down] finds it. It starts only one.
func (l *Lab) startFakes(ctx context.Context) error {
	if exists(string(fakes)) {
		return nil
	}
	cgroups, err := Host{name: "clouds"}.cgroups()
	if err != nil {
		return err
	}
	const script = `program=$1 socket=$2; shift 2
		for cgroup; do mkdir "$cgroup"; echo $$ >"$cgroup/cgroup.procs"; done
		exec "$program" clouds "$socket"`
	log, err := os.Create(filepath.Join(stateDir, "clouds.log"))
	if err != nil {
		return err
	}
	// With no network at all, a mistake in a fake can reach nothing.
	args := []string{"--net", "sh", "-ec", script, "sh", filepath.Join(l.checkout, "bin", "spirelet-lab"), string(fakes)}
	cmd := exec.Command("unshare", append(args, cgroups...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = stateDir, log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(cmd.Start(), log.Close()); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }() // it ends by being killed
	if err := WaitFor(ctx, time.Minute, func(context.Context) error { return SetCloudFault(cloudfake.NoFault) }); err != nil {
		said, _ := os.ReadFile(log.Name())
		return fmt.Errorf("%w\n%s", err, lastLines(string(said), 20))
	}
	return nil
}

// SetCloudFault makes every cloud's API misbehave, until it is set to NoFault.
func SetCloudFault(fault cloudfake.Fault) error { return fakes.SetFault(fault) }
