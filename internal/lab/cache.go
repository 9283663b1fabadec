package lab

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/retry"
)

// machinePackages names the Debian package of each program that the lab runs
// on the machine itself.
var machinePackages = []struct{ program, name string }{
	{"debootstrap", "debootstrap"},
	{"systemd-nspawn", "systemd-container"},
	{"ip", "iproute2"},
	{"nsenter", "util-linux"},
}

// fillCache makes the read-only layers of the hosts' disks. SPIRE takes longest
// and is needed last, so its build goes on in the background.
func (l *Lab) fillCache(ctx context.Context) error {
	buildCtx, cancel := context.WithCancel(ctx)
	l.spireDir, l.cancelSPIRE = sync.OnceValues(func() (string, error) { return l.build(buildCtx, "SPIRE", "spire.sh") }), cancel
	go l.spireDir() //nolint:errcheck // InstallProduct gets the result.

	if err := l.installMachinePackages(ctx); err != nil {
		return err
	}
	var debian, kubernetes, etcd string
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		debian, err = cached("debian-"+debianRecipe(), func(dir string) error { return l.bootstrapDebian(groupCtx, dir) })
		return err
	})
	group.Go(func() (err error) {
		kubernetes, err = l.cachedKubernetes(groupCtx, l.kubernetes)
		return err
	})
	group.Go(func() (err error) {
		etcd, err = l.cachedEtcd(groupCtx)
		return err
	})
	if err := group.Wait(); err != nil {
		return err
	}
	l.sources = imageSources{debian: debian, kubernetes: kubernetes, etcd: etcd}
	images, err := l.cachedImages(ctx, l.kubernetes, l.sources)
	l.layers = []string{images, kubernetes, etcd, debian}
	return err
}

func (l *Lab) cachedEtcd(ctx context.Context) (string, error) {
	built, err := l.build(ctx, "etcd", "etcd.sh")
	if err != nil {
		return "", err
	}
	return cached(filepath.Base(built), func(dir string) error { return copyInto(ctx, dir, "/usr/bin/etcd", filepath.Join(built, "etcd")) })
}

func (l *Lab) cachedKubernetes(ctx context.Context, version string) (string, error) {
	return cached("kubernetes-"+version, func(dir string) error { return l.fetchKubernetes(ctx, version, dir) })
}

func (l *Lab) cachedImages(ctx context.Context, version string, from imageSources) (string, error) {
	return cached("images-"+version+"-"+shortHash(debianRecipe(), filepath.Base(from.etcd), imagesRevision), func(dir string) error {
		return l.buildImages(ctx, version, dir, from)
	})
}

// cached returns the cache's folder of that name, which fill makes if it is
// absent. A folder gets its name only once it is complete.
func cached(name string, fill func(dir string) error) (string, error) {
	userCache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(userCache, "spirelet", "lab", name)
	if exists(dir) {
		return dir, nil
	}
	partial := dir + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return "", err
	}
	if err := os.MkdirAll(partial, 0o755); err != nil {
		return "", err
	}
	if err := fill(partial); err != nil {
		return "", err
	}
	return dir, os.Rename(partial, dir)
}

func shortHash(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\n")))
	return fmt.Sprintf("%x", sum[:6])
}

// build runs a script of tools/ that compiles a program unless it is cached, and returns the folder that it prints.
func (l *Lab) build(ctx context.Context, what, name string, args ...string) (string, error) {
	script := filepath.Join(l.checkout, "tools", name)
	if !exists(script) {
		return "", hint.Wrap(fmt.Errorf("%s is missing", script), "run the lab from bin/ in a checkout of the project")
	}
	ctx, done := context.WithCancel(ctx)
	defer done()
	go func() {
		// A cached program is there before the first line.
		for pause := 5 * time.Second; retry.Sleep(ctx, pause); pause = time.Minute {
			l.say("%s: building (once; up to 15 minutes on two cores)", what)
		}
	}()
	return run(ctx, script, args...)
}

func (l *Lab) installMachinePackages(ctx context.Context) error {
	var missing []string
	for _, p := range machinePackages {
		if _, err := exec.LookPath(p.program); err != nil {
			missing = append(missing, p.name)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	names := strings.Join(missing, " ")
	if _, err := exec.LookPath("apt-get"); err != nil {
		return hint.Wrap(errors.New("the lab needs programs that this machine lacks"), "install your distribution's equivalent of: %s", names)
	}
	l.say("installing %s", names)
	// One unreachable source fails the update, though the others may be enough.
	_, updateErr := run(ctx, "apt-get", "update")
	install := []string{"DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "--yes", "--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"}
	if _, err := run(ctx, "env", append(install, missing...)...); err != nil {
		return errors.Join(updateErr, err)
	}
	return nil
}
