package kubelet

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// rendered returns the flags as systemd would pass them.
func rendered(t *testing.T, kubeProxy bool) []string {
	t.Helper()
	match := regexp.MustCompile(`(?m)^Environment="KUBELET_KUBECONFIG_ARGS=([^"%$\\]*)"$`).FindSubmatch(RenderDropIn(kubeProxy))
	if match == nil {
		t.Fatalf("no quoted assignment free of specifiers in:\n%s", RenderDropIn(kubeProxy))
	}
	return append([]string{"/usr/bin/kubelet"}, strings.Fields(string(match[1]))...)
}

func TestOnlyANodeWithOurKubeProxyGetsItsLabel(t *testing.T) {
	for _, kubeProxy := range []bool{true, false} {
		if got := slices.Contains(rendered(t, kubeProxy), "--node-labels=spirelet/kube-proxy=true"); got != kubeProxy {
			t.Errorf("kubeProxy %v: labelled is %v", kubeProxy, got)
		}
	}
}

func TestTheKubeletIsOrderedAfterTheDaemonButDoesNotNeedIt(t *testing.T) {
	text := string(RenderDropIn(true))
	if !strings.Contains(text, "\nWants=spirelet.service\nAfter=spirelet.service\n") || strings.Contains(text, "Requires=") {
		t.Error(text)
	}
}

func TestCheckSeesLaterFlagsThatUndoOurs(t *testing.T) {
	for later, want := range map[string]string{
		"": "",
		"--config=/var/lib/kubelet/config.yaml --v 2": "",
		"--bootstrap-kubeconfig=":                     "",
		"--bootstrap-kubeconfig /etc/b.conf":          "--bootstrap-kubeconfig",
		"--rotate-certificates":                       "--rotate-certificates=true",
		"--rotate_server_certificates=true --v=2":     "--rotate-server-certificates=true",
		"--tls-cert-file /own.pem":                    "--tls-cert-file=/own.pem",
		"--kubeconfig=/own.conf":                      "--kubeconfig=/own.conf",
	} {
		err := CheckFlags(append(rendered(t, true), strings.Fields(later)...))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("with %q: got %v, want %q", later, err, want)
		}
	}
	if err := CheckFlags([]string{"kubelet", "--kubeconfig=" + layout.KubeletKubeconfig}); err == nil {
		t.Error("a kubelet without our flags passes")
	}
}

func TestRemoveLeavesOtherDropIns(t *testing.T) {
	root := layout.Root(t.TempDir())
	if _, err := WriteDropIn(root, true); err != nil || !HasDropIn(root) {
		t.Fatal(err)
	}
	other := filepath.Join(filepath.Dir(root.Path(layout.KubeletDropIn)), "20-own.conf")
	if err := os.WriteFile(other, nil, 0o644); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if err := RemoveDropIn(root); err != nil || HasDropIn(root) {
			t.Fatal(err)
		}
	}
	if _, err := os.Stat(other); err != nil {
		t.Error(err)
	}
}
