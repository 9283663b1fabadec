package kubelet_test

import (
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/state"
)

const (
	unitFile   = "/usr/lib/systemd/system/kubelet.service"
	dropIns    = "/etc/systemd/system/kubelet.service.d/"
	stockFlags = "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
	moreFlags  = "[Service]\nEnvironment=\"KUBELET_KUBECONFIG_ARGS=" + stockFlags + " --max-pods=250 --cloud-provider external\"\n"
)

// kubeadmUnit returns a host with the units of Kubernetes' packages, and these files.
func kubeadmUnit(t *testing.T, files map[string]string) layout.Root {
	root := layout.Root(t.TempDir())
	for _, path := range []string{unitFile, unitFile + ".d/10-kubeadm.conf"} {
		text, err := os.ReadFile("../../lab/hostfs" + path)
		if err != nil {
			t.Fatal(err)
		}
		write(t, root, path, text)
	}
	write(t, root, "/var/lib/kubelet/kubeadm-flags.env", []byte(`KUBELET_KUBEADM_ARGS="--hostname-override=Node1"`))
	for path, text := range files {
		write(t, root, path, []byte(text))
	}
	return root
}

func commandLine(t *testing.T, root layout.Root) []string {
	t.Helper()
	service, err := systemd.ReadService(root, layout.KubeletUnit, nil)
	if err != nil {
		t.Fatal(err)
	}
	return service.CommandLine()
}

var kubespray = map[string]string{
	dropIns + "10-kubeadm.conf":           "",
	"/etc/systemd/system/kubelet.service": "[Service]\nEnvironmentFile=-/etc/kubernetes/kubelet.env\nExecStart=/usr/local/bin/kubelet \\\n\t\t$KUBELET_HOSTNAME \\\n# a remark\n\t\t$KUBELET_ARGS\n",
	"/etc/kubernetes/kubelet.env":         "KUBELET_HOSTNAME=\"--hostname-override=node1\"\n\nKUBELET_ARGS=\"" + stockFlags + " \\\n--config=/etc/kubernetes/kubelet-config.yaml \\\n--rotate-server-certificates=true \"\n",
}

func TestTheDropInChangesCredentialsAndNothingElse(t *testing.T) {
	const wrapped = "[Service]\nExecStart=\nExecStart="
	for name, c := range map[string]struct {
		files         map[string]string
		keeps, refuse string
	}{
		"kubeadm's unit":                     {keeps: "--config=/var/lib/kubelet/config.yaml --hostname-override=Node1"},
		"flags in the variable":              {files: map[string]string{dropIns + "20-site.conf": moreFlags}, keeps: "--max-pods=250 --cloud-provider external"},
		"the variable from systemctl edit":   {files: map[string]string{dropIns + "override.conf": moreFlags}, keeps: "--max-pods=250"},
		"the variable in an EnvironmentFile": {files: map[string]string{"/etc/default/kubelet": "KUBELET_KUBECONFIG_ARGS=" + stockFlags + " --v=4"}, keeps: "--v=4"},
		"a later flag for credentials":       {files: map[string]string{"/etc/default/kubelet": "KUBELET_EXTRA_ARGS='--rotate-certificates --v=4'"}, keeps: "--v=4"},
		"kubespray's unit":                   {files: kubespray, keeps: "/usr/local/bin/kubelet --hostname-override=node1"},
		"a later command with the variable":  {files: map[string]string{dropIns + "override.conf": wrapped + "/opt/kubelet $KUBELET_KUBECONFIG_ARGS --v=4"}, keeps: "--v=4"},
		"a wrapper with the variable":        {files: map[string]string{dropIns + "20-site.conf": wrapped + "/opt/wrap $KUBELET_KUBECONFIG_ARGS --v=4"}, keeps: "--v=4"},
		"a later command without it":         {files: map[string]string{dropIns + "override.conf": wrapped + "/usr/bin/kubelet " + stockFlags}, refuse: "override.conf sets the kubelet's ExecStart after our drop-in"},
		"a later command, and more flags": {
			files:  map[string]string{dropIns + "20-site.conf": moreFlags, dropIns + "override.conf": wrapped + "/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS"},
			refuse: "override.conf",
		},
		"a wrapper that would lose flags": {files: map[string]string{dropIns + "20-site.conf": moreFlags + wrapped + "/opt/wrap $KUBELET_KUBECONFIG_ARGS"}, refuse: "without --max-pods=250"},
		"a script without the variable":   {files: map[string]string{dropIns + "20-site.conf": wrapped + "/opt/start", "/opt/start": "exec kubelet " + stockFlags}, refuse: "through another program"},
		"another kubeconfig":              {files: map[string]string{"/etc/default/kubelet": "KUBELET_EXTRA_ARGS=--kubeconfig=/var/lib/kubelet/kubeconfig"}, refuse: "manages only"},
	} {
		t.Run(name, func(t *testing.T) {
			root := kubeadmUnit(t, c.files)
			_, err := kubelet.WriteDropIn(root, true)
			if c.refuse != "" {
				if err == nil || !strings.Contains(err.Error(), c.refuse) || hint.Of(err) == "" || kubelet.HasDropIn(root) {
					t.Fatalf("got %v, want a refusal with %q and a hint", err, c.refuse)
				}
				return
			}
			args := commandLine(t, root)
			if err != nil || kubelet.CheckFlags(args) != nil || kubelet.CheckDropIn(root) != nil || !strings.Contains(strings.Join(args, " "), c.keeps) {
				t.Fatalf("got %v and %q", err, args)
			}
			if changed, err := kubelet.WriteDropIn(root, true); changed || err != nil {
				t.Errorf("a second join: changed %t, %v", changed, err)
			}
			if err := kubelet.PinAddress(root, state.State{}, netip.MustParseAddr("10.0.0.1")); err != nil {
				t.Fatal(err)
			}
			if args = commandLine(t, root); kubelet.CheckFlags(args) != nil || !slices.Contains(args, "--node-ip=10.0.0.1") || !strings.Contains(strings.Join(args, " "), c.keeps) {
				t.Errorf("held to an address: %q", args)
			}
		})
	}
}

func TestKubeadmsUnitKeepsItsOwnCommand(t *testing.T) {
	for name, files := range map[string]map[string]string{
		"as it is":           nil,
		"in a shell":         {dropIns + "20-site.conf": "[Service]\nExecStart=\nExecStart=/bin/sh -c 'exec kubelet $KUBELET_KUBECONFIG_ARGS'"},
		"through its script": {dropIns + "20-site.conf": "[Service]\nExecStart=\nExecStart=/opt/start", "/opt/start": "exec kubelet $KUBELET_KUBECONFIG_ARGS"},
	} {
		root := kubeadmUnit(t, files)
		_, err := kubelet.WriteDropIn(root, false)
		if text, _ := os.ReadFile(root.Path(layout.KubeletDropIn)); err != nil || string(text) != string(kubelet.RenderDropIn(false)) {
			t.Errorf("%s: got %v and\n%s", name, err, text)
		}
	}
}

func TestAChangeThatTheDropInHidesIsFoundAndAJoinUncoversIt(t *testing.T) {
	for want, c := range map[string]struct{ before, later map[string]string }{
		"--max-pods=250": {nil, map[string]string{dropIns + "20-site.conf": moreFlags}},
		"/opt/kubelet":   {kubespray, map[string]string{"/etc/systemd/system/kubelet.service": "[Service]\nExecStart=/opt/kubelet"}},
	} {
		root := kubeadmUnit(t, c.before)
		if _, err := kubelet.WriteDropIn(root, true); err != nil {
			t.Fatal(err)
		}
		for path, text := range c.later {
			write(t, root, path, []byte(text))
		}
		if err := kubelet.CheckDropIn(root); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if _, err := kubelet.WriteDropIn(root, true); err != nil || kubelet.CheckDropIn(root) != nil || !slices.Contains(commandLine(t, root), want) {
			t.Errorf("got %v and %q", err, commandLine(t, root))
		}
	}
}

func TestAUnitTellsItsNameAndWhichOfKubeadmsFlagsItOverrides(t *testing.T) {
	const flag = "register-with-taints"
	for _, c := range []struct {
		files      map[string]string
		value      string
		overridden bool
	}{
		{nil, "", false},
		{map[string]string{"/etc/default/kubelet": "KUBELET_EXTRA_ARGS=--" + flag + "=a:NoSchedule"}, "a:NoSchedule", true},
		{kubespray, "", true},
	} {
		unit, err := kubelet.ReadUnit(kubeadmUnit(t, c.files))
		if value, overridden := unit.Overrides(flag); err != nil || value != c.value || overridden != c.overridden || unit.NodeName() != "node1" {
			t.Errorf("%v: got %q, %t, %q, %v", c.files, value, overridden, unit.NodeName(), err)
		}
	}
	if _, err := kubelet.ReadUnit(layout.Root(t.TempDir())); !strings.Contains(hint.Of(err), "install") {
		t.Errorf("with no unit: %v", err)
	}
}
