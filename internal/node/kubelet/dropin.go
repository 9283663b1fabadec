// Package kubelet sets up and inspects this node's kubelet: its systemd drop-in and
// kubeconfig, how it treats clients, what it serves, and when it needs a restart.
package kubelet

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/systemd"
	"github.com/spirelet/spirelet/internal/node/process"
)

// bootstrapFlag makes a kubelet exit, or send a CSR, unless kubelet.conf holds
// a certificate that has not expired.
const bootstrapFlag = "bootstrap-kubeconfig"

// ClientCAFlag is in the drop-in, but the operator may pass it too, and then wins.
const ClientCAFlag = "client-ca-file"

type flag struct{ name, value string }

var required = []flag{
	{"kubeconfig", layout.KubeletKubeconfig},
	{"rotate-certificates", "false"},
	{"rotate-server-certificates", "false"},
	{"tls-cert-file", layout.KubeletServingFile},
	{"tls-private-key-file", layout.KubeletServingFile},
}

// argsVariable comes first on the kubelet's command line, so the operator's flags win.
const argsVariable = "KUBELET_KUBECONFIG_ARGS"

// ourArgs are flags, because `kubeadm upgrade` rewrites the kubelet's config.yaml. With
// kubeProxy, the kubelet registers its Node with the label that selects our kube-proxy.
func ourArgs(kubeProxy bool) string {
	var args []string
	for _, f := range required {
		args = append(args, "--"+f.name+"="+f.value)
	}
	args = append(args, "--"+ClientCAFlag+"="+layout.KubeletClientCAFile)
	if kubeProxy {
		args = append(args, "--node-labels="+layout.KubeProxyLabel+"=true")
	}
	return strings.Join(args, " ")
}

// appendedVariable passes our flags at the end of the command line. It is for a unit in which setting argsVariable would
// drop the operator's flags, or be overridden.
const appendedVariable = "SPIRELET_KUBELET_ARGS"

const dropInTemplate = `# Written by "spirelet join", and removed by "spirelet leave".
[Unit]
Wants=%[1]s
After=%[1]s

[Service]
%[2]s
Environment=%[3]s
# The same with --node-ip, if the kubelet has ever chosen an address that is not granted.
EnvironmentFile=-%[4]s
`

// RenderDropIn returns the drop-in for kubeadm's own unit.
func RenderDropIn(kubeProxy bool) []byte {
	return fmt.Appendf(nil, dropInTemplate, layout.DaemonUnit, "# Replaces kubeadm's value, which holds --"+bootstrapFlag+".",
		systemd.Quote(argsVariable+"="+ourArgs(kubeProxy)), layout.KubeletAddressFile)
}

// renderAppending returns the drop-in that repeats the unit's command, with our flags last.
// The unit's variables stay in it, so the operator's later changes to them take effect.
func renderAppending(command systemd.Setting, kubeProxy bool) []byte {
	lines := fmt.Sprintf("# The unit's own command, then our flags. If that command changes, run the join line again.\nExecStart=\nExecStart=%s $%s", command.Value, appendedVariable)
	return fmt.Appendf(nil, dropInTemplate, layout.DaemonUnit, lines, systemd.Quote(appendedVariable+"="+appendedArgs(kubeProxy)), layout.KubeletAddressFile)
}

func appendedArgs(kubeProxy bool) string { return "--" + bootstrapFlag + "= " + ourArgs(kubeProxy) }

// WriteDropIn installs the drop-in that suits the kubelet's unit. The caller reloads systemd.
func WriteDropIn(root layout.Root, kubeProxy bool) (changed bool, err error) {
	text := RenderDropIn(kubeProxy)
	unit, err := ReadUnit(root)
	if err == nil {
		text, err = unit.DropIn(kubeProxy)
	}
	if err != nil && !errors.Is(err, systemd.ErrNoUnit) {
		return false, err
	}
	if changed, err = atomicfile.Ensure(root.Path(layout.KubeletDropIn), text, 0o644, 0o755); changed {
		err = atomicfile.Remove(root.Path(layout.KubeletAddressFile)) // it repeats the former flags
	}
	return changed, err
}

// HasDropIn reports whether the drop-in is installed.
func HasDropIn(root layout.Root) bool { return root.Has(layout.KubeletDropIn) }

// RemoveDropIn deletes the drop-in, if it is there. The caller reloads systemd.
func RemoveDropIn(root layout.Root) error {
	return systemd.RemoveDropIn(root, layout.KubeletDropIn)
}

// OwnsFlag reports whether the drop-in decides the kubelet flag of this name.
func OwnsFlag(name string) bool {
	return name == bootstrapFlag || slices.ContainsFunc(required, func(f flag) bool { return f.name == name })
}

// CheckFlags returns an error unless a kubelet with this command line runs on our
// certificates. The drop-in alone does not prove it: flags from
// kubeadm-flags.env and /etc/default/kubelet come later, and win.
func CheckFlags(args []string) error {
	const remedy = "run the join line again: it fits our drop-in to the kubelet's unit, or names the file that is in the way"
	if value, _ := process.Flag(args, bootstrapFlag); value != "" {
		return hint.Wrap(fmt.Errorf("the kubelet runs with --%s", bootstrapFlag), remedy)
	}
	for _, want := range required {
		switch value, set := process.Flag(args, want.name); {
		case !set:
			return hint.Wrap(fmt.Errorf("the kubelet runs without --%s=%s", want.name, want.value), remedy)
		case value != want.value:
			return hint.Wrap(fmt.Errorf("the kubelet runs with --%s=%s, not %s", want.name, value, want.value), remedy)
		}
	}
	return nil
}
