//go:build lab

package initcluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/initcluster/initconfig"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

// The real kubeadm runs chrooted into the test's root. What needs a kubelet is left out: its preflight
// checks, and of `kubeadm init` all but the manifests and the phases that write to an API server.
const kubeadmScript = `#!/bin/bash
echo "kubeadm $*" >>$ROOT/calls
case "$*" in
"init phase preflight"*) test ! -e $ROOT/fail-preflight ;;
"init --config"*)
	test ! -e $ROOT/fail-kubeadm || exit 1
	set -e
	$KUBEADM --rootfs $ROOT init phase control-plane all --config ${3#$ROOT}
	cp $ADMIN $ROOT/etc/kubernetes/admin.conf
	for phase in "upload-config kubeadm" "bootstrap-token --skip-token-print"; do
		$KUBEADM init phase $phase --config $3 --kubeconfig $ADMIN
	done
	$KUBECTL --kubeconfig $ADMIN --cache-dir $ROOT/cache -n kube-system get secrets -o 'go-template={{range .items}}{{.data.expiration|base64decode}}{{end}}' >$ROOT/token-expiry ;;
*)
	cp $ROOT` + journalFile + ` $ROOT/journal-during-"$3" 2>/dev/null
	exec $KUBEADM --rootfs $ROOT "${@#$ROOT}" ;;
esac
`

// The test starts the server, in place of systemd.
const serverScript = `#!/bin/bash
echo "spirelet-server $*" >>$ROOT/calls
test "$1" != init || set -- "$@" --no-start --listen $LISTEN --metrics-address $METRICS
exec $SERVER "$@"
`

var agentBinary = sync.OnceValues(func() (string, error) {
	path := filepath.Join(os.Getenv("AGENT_DIR"), "spirelet")
	out, err := exec.Command("go", "build", "-o", path, "github.com/spirelet/spirelet/cmd/agent").CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w\n%s", err, out)
	}
	return path, err
})

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "agent")
	if err = errors.Join(err, os.Setenv("AGENT_DIR", dir)); err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	m.Run()
}

// world is a blank host with a TPM.
type world struct {
	t       *testing.T
	root    layout.Root
	server  *spiretest.Server
	started bool
	options Options
	// killAt is the step at whose start the next run ends, as if killed.
	killAt string
}

func newWorld(t *testing.T) *world {
	if os.Geteuid() != 0 {
		t.Skip("kubeadm --rootfs needs root")
	}
	local, _ := serverconn.LocalAddresses()
	if len(local) == 0 {
		t.Skip("kubeadm needs an address that is not loopback; nothing dials it")
	}
	w := &world{t: t, server: spiretest.Init(t)}
	w.root = w.server.Root
	w.must(errors.Join(os.RemoveAll(w.root.Path(layout.ServerStateDir)), os.RemoveAll(w.root.Path(layout.ConfigDir)), os.MkdirAll(w.root.Path(systemdDir), 0o755)))
	bin := t.TempDir()
	w.must(errors.Join(os.WriteFile(bin+"/kubeadm", []byte(kubeadmScript), 0o700), os.WriteFile(bin+"/spirelet-server", []byte(serverScript), 0o700)))
	for name, value := range map[string]string{
		"PATH": bin + ":" + spiretest.Dir(t) + ":" + os.Getenv("PATH"), "SPIRELET_TEST_ROOT": string(w.root), "ROOT": string(w.root),
		"KUBEADM": kubetest.Program(t, "kubeadm"), "KUBECTL": kubetest.Program(t, "kubectl"), "KUBECONFIG": w.root.Path("none"),
		"SERVER": w.server.Binary, "LISTEN": w.server.Address, "METRICS": w.server.Metrics, config.TPMEnv: tpmtest.Start(t).Socket,
	} {
		t.Setenv(name, value)
	}
	w.options = Options{
		Server:   serverconn.Target{Address: w.server.Address, TrustDomain: w.server.Domain},
		Evidence: "tpm", Spirelet: w.spirelet,
		Flags: initconfig.Flags{
			ControlPlaneEndpoint: spiretest.FreeAddress(t), AdvertiseAddress: local[0].String(), NodeName: "cp1",
			KubernetesVersion: "v" + kubetest.Version(), CRISocket: "unix://" + w.root.Path("unused.sock"),
		},
	}
	w.configure("")
	return w
}

// configure sets the operator's file. Its keys are quick to make.
func (w *world) configure(more string) {
	w.put("/kubeadm.yaml", "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nencryptionAlgorithm: ECDSA-P256\n"+more)
	var err error
	w.options.File, err = initconfig.Load(w.root.Path("/kubeadm.yaml"))
	w.must(err)
}

// startAPIServer gives kubeadm the cluster that its kubelet would have started.
func (w *world) startAPIServer() *kubetest.Cluster {
	api := kubetest.Start(w.t, kubetest.Options{})
	w.t.Setenv("ADMIN", api.AdminFile)
	return api
}

// spirelet runs the real command. Of a join, which needs systemd, it only has the flags parsed.
func (w *world) spirelet(ctx context.Context, out io.Writer, args ...string) error {
	w.put("/calls", w.read("/calls")+"spirelet "+strings.Join(args, " ")+"\n")
	binary, err := agentBinary()
	w.must(err)
	if args[0] == "join" {
		return exec.CommandContext(ctx, binary, append(args, "--help")...).Run()
	}
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Stdout, cmd.Stderr = out, out
	return cmd.Run()
}

var errKilled = errors.New("killed")

type stepWriter struct {
	*world
	bytes.Buffer
}

func (s *stepWriter) Write(data []byte) (int, error) {
	if s.killAt != "" && bytes.HasPrefix(data, []byte("["+s.killAt+"]")) {
		s.killAt = ""
		panic(errKilled)
	}
	if bytes.HasPrefix(data, []byte("[enroll]")) && !s.started {
		s.started = true
		s.server.Start()
	}
	return s.Buffer.Write(data)
}

// run returns what init printed, and with it its error and hint.
func (w *world) run() (printed string, err error) {
	out := &stepWriter{world: w}
	defer func() {
		if cause := recover(); cause != nil {
			if err, _ = cause.(error); !errors.Is(err, errKilled) {
				panic(cause)
			}
		}
		if printed = out.String(); err != nil {
			printed += err.Error() + "\nhint: " + hint.Of(err)
		}
	}()
	return "", Init(w.t.Context(), w.root, out, w.options)
}

func (w *world) succeeds(want ...string) string {
	w.t.Helper()
	printed, err := w.run()
	if err != nil {
		w.t.Fatal(printed)
	}
	w.holds(printed, want...)
	return printed
}

func (w *world) fails(want ...string) string {
	w.t.Helper()
	printed, err := w.run()
	if err == nil {
		w.t.Fatalf("it succeeded:\n%s", printed)
	}
	w.holds(printed, want...)
	return printed
}

// refuses also checks that nothing was changed.
func (w *world) refuses(want ...string) {
	w.t.Helper()
	before := w.files()
	w.fails(want...)
	if after := w.files(); after != before {
		w.t.Errorf("the files changed from\n%s\nto\n%s", before, after)
	}
}

func (w *world) holds(text string, want ...string) {
	w.t.Helper()
	for _, part := range want {
		if !strings.Contains(text, part) {
			w.t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}

func steps(printed string) (names string) {
	for _, match := range regexp.MustCompile(`(?m)^\[([a-z]+)\]`).FindAllStringSubmatch(printed, -1) {
		if match[1] != "warning" && !strings.HasSuffix(names, " "+match[1]) {
			names += " " + match[1]
		}
	}
	return strings.TrimSpace(names)
}

// files lists the host's lasting files, apart from those of a server that runs.
func (w *world) files() (list string) {
	for _, top := range []string{"/etc", "/var"} {
		_ = filepath.WalkDir(w.root.Path(top), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !(w.started && strings.Contains(path, layout.ServerStateDir)) {
				info, _ := entry.Info()
				list += fmt.Sprintln(path, info.ModTime())
			}
			return nil
		})
	}
	return list
}

func (w *world) put(path, text string) {
	w.t.Helper()
	_, err := atomicfile.Ensure(w.root.Path(path), []byte(text), 0o600, 0o755)
	w.must(err)
}

func (w *world) read(path string) string {
	text, _ := os.ReadFile(w.root.Path(path))
	return string(text)
}

func (w *world) remove(path string) { w.must(os.RemoveAll(w.root.Path(path))) }

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}
