// Package lab runs a real Kubernetes cluster on one Linux machine. Each host
// is a systemd-nspawn container with its own disk, network namespace and TPM.
//
// [Lab.Up] builds the usual cluster. A scenario that needs another builds it
// from the same steps: [Lab.Boot], [Lab.InstallProduct],
// [Lab.InitControlPlane], [Lab.TokenJoin] and [Host.Run].
//
// A machine has one lab. Everything in it needs root.
package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/spirelet/spirelet/internal/base/hint"
)

const (
	// DefaultKubernetes is the version that the lab runs unless told otherwise.
	DefaultKubernetes = "1.34.3"

	stateDir = "/var/lib/spirelet-lab"
	keptFile = stateDir + "/kept"
	lockFile = "/run/lock/spirelet-lab.lock"
)

// Options says what a lab is made from.
type Options struct {
	// Checkout is the project's folder, with tools/ and a built bin/.
	Checkout string
	// Kubernetes is a version without the "v"; empty means DefaultKubernetes.
	Kubernetes string
	// Progress gets a line for each step; nil discards them.
	Progress io.Writer
}

// Lab is the machine's lab, held by this process.
type Lab struct {
	checkout    string
	kubernetes  string
	layers      []string // of every host's disk, topmost first
	sources     imageSources
	endpoint    Host   // in front of the API servers
	etcd        string // the section of the kubeadm configuration
	spireDir    func() (string, error)
	cancelSPIRE context.CancelFunc
	lock        *flock.Flock

	started    time.Time
	progressMu sync.Mutex
	progress   io.Writer
}

// New fetches and builds whatever is not cached, and returns a lab with no
// hosts. It waits for a process that holds the lab, clears what a crashed one
// left, and refuses to replace a lab that was kept. The caller ends with
// [Lab.Close] or [Lab.Keep].
func New(ctx context.Context, options Options) (*Lab, error) {
	checkout, err := filepath.Abs(options.Checkout)
	if err != nil {
		return nil, err
	}
	l := &Lab{
		checkout:   checkout,
		kubernetes: cmp.Or(options.Kubernetes, DefaultKubernetes),
		endpoint:   ControlPlane,
		etcd:       stackedEtcd,
		lock:       flock.New(lockFile),
		started:    time.Now(),
		progress:   options.Progress,
	}
	if err := checkVersion(l.kubernetes); err != nil {
		return nil, err
	}
	if err := needRoot(); err != nil {
		return nil, err
	}
	if err := l.acquire(ctx); err != nil {
		return nil, err
	}
	if err := l.create(ctx); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *Lab) acquire(ctx context.Context) error {
	locked, err := l.lock.TryLock()
	if err == nil && !locked {
		l.say("waiting for another process to finish with the lab")
		_, err = l.lock.TryLockContext(ctx, time.Second)
	}
	if err != nil {
		return fmt.Errorf("locking the lab: %w", err)
	}
	if exists(keptFile) && ControlPlane.Running() {
		err := hint.Wrap(errors.New("a lab is already up"), "remove it with: spirelet-lab down")
		return errors.Join(err, l.lock.Unlock())
	}
	return nil
}

func (l *Lab) create(ctx context.Context) error {
	if err := l.fillCache(ctx); err != nil {
		return err
	}
	if err := Down(); err != nil {
		return fmt.Errorf("clearing an earlier lab: %w", err)
	}
	if err := os.Mkdir(stateDir, 0o700); err != nil {
		return err
	}
	if err := createLabCgroups(); err != nil {
		return err
	}
	return createSwitch(ctx)
}

// Keep leaves the lab running after this process, until [Down].
func (l *Lab) Keep() error {
	return errors.Join(os.WriteFile(keptFile, nil, 0o600), l.lock.Unlock())
}

// Close removes the lab.
func (l *Lab) Close() error {
	l.cancelSPIRE()
	_, _ = l.spireDir() // only to wait until the build has ended
	return errors.Join(Down(), l.lock.Unlock())
}

// Down removes every process, cgroup, namespace and disk of the machine's lab,
// however far its creation got. It leaves the cache.
func Down() error {
	if err := needRoot(); err != nil {
		return err
	}
	if err := removeLabCgroups(); err != nil {
		return err
	}
	if err := errors.Join(removeSwitch(), removeVolumes()); err != nil {
		return err
	}
	return os.RemoveAll(stateDir)
}

func (l *Lab) say(format string, args ...any) {
	if l.progress == nil {
		return
	}
	l.progressMu.Lock()
	defer l.progressMu.Unlock()
	fmt.Fprintf(l.progress, "[%4.0fs] %s\n", time.Since(l.started).Seconds(), fmt.Sprintf(format, args...))
}

func needRoot() error {
	if os.Geteuid() != 0 {
		return hint.Wrap(errors.New("the lab needs root, to make namespaces"), "run it with sudo")
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
