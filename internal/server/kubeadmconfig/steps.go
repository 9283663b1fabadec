package kubeadmconfig

import (
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// Settings are the parts of a configuration that decide how a change is applied.
type Settings struct {
	trustsRoot, verifiesKubelets bool
	stackedEtcd, etcdTrustsRoot  bool
}

// Settings returns them as they are now: before Edit, or after it.
func (c *Config) Settings() Settings {
	return Settings{
		trustsRoot:       c.apiServer().get(clientCAFlag).String() == layout.APIServerCAFile,
		verifiesKubelets: c.verifiesKubelets(),
		stackedEtcd:      c.hasLocalEtcd(),
		etcdTrustsRoot:   c.localEtcd().get(etcdTrustFlag).String() == c.etcdTrustFile(),
	}
}

// Change is an edit of a configuration, for which an operator needs the steps.
type Change struct {
	Options
	Before, After Settings
	// Running is set if Before is what a cluster stores.
	Running bool
	// File is where the edited configuration is saved.
	File string
	// Prepare is the command that writes the API server's CA file, or "" away from the server.
	Prepare string
}

// Steps returns what to do next. Each indented line is a command that works when pasted.
func (c Change) Steps() string {
	file := "'" + strings.ReplaceAll(c.File, "'", `'\''`) + "'"
	var lines []string
	switch {
	case c.Running || c.Undo:
		lines = c.applySteps(file)
	case len(c.Identities) > 0:
		return "A new cluster cannot start from this: a host gets its SVIDs once it has joined. Leave --identity out until then.\n"
	case c.Identities != nil && c.Before.trustsRoot: // the saved file of a cluster whose API servers have lost their SVIDs
		lines = []string{"  kubeadm init phase control-plane all --config " + file + "    # on each control-plane host, with your InitConfiguration and --patches"}
	default:
		lines = []string{
			"  kubeadm init phase certs ca --config " + file,
			c.prepare("the control-plane host"),
			"  kubeadm init --config " + file,
			"  spirelet-server cluster apply --kubeadm-config " + file + "    # on the server",
		}
	}
	return "With the output in " + file + " on a control-plane host, run these in order:\n" + strings.Join(lines, "\n") + "\n"
}

func (c Change) prepare(where string) string {
	if c.Prepare == "" {
		return "On " + where + ", run the line that `spirelet-server join-command --control-plane` prints on the server. Then:"
	}
	return "  " + c.Prepare + "    # on " + where
}

func (c Change) applySteps(file string) (lines []string) {
	const (
		upgrade     = "  kubeadm upgrade node phase control-plane --certificate-renewal=false"
		inTurn      = "    # on each control-plane host in turn, with your usual --patches"
		withEtcd    = upgrade + inTurn
		withoutEtcd = upgrade + " --etcd-upgrade=false" + inTurn
		etcdEdits   = "The next steps also write etcd.yaml anew, which the diff does not show. Flags added to it by hand, such as --quota-backend-bytes, " +
			"will be lost: put them in etcd.local.extraArgs of the configuration, and upload it again. Then:"
	)
	if !c.Before.trustsRoot && !c.Undo {
		lines = append(lines, c.prepare("each control-plane host"), "  spirelet-server cluster apply    # on the server")
	}
	if c.After.etcdTrustsRoot && !c.Before.etcdTrustsRoot {
		lines = append(lines, "  spirelet control-plane prepare-etcd    # on each control-plane host")
	}
	lines = append(lines,
		"  kubeadm upgrade diff $(kubeadm version -o short)    # on each control-plane host: what it shows, such as flags added by hand, will be lost",
		"  kubeadm init phase upload-config kubeadm --config "+file+"    # on one control-plane host")

	// etcd must trust the root before its API server shows an SVID, and until that has stopped. The stored
	// configuration may be ahead of the manifests, so what was asked for counts even if it changes nothing.
	switch {
	case c.After.etcdTrustsRoot:
		lines = append(lines, etcdEdits, withEtcd)
	case c.Before.etcdTrustsRoot || c.After.stackedEtcd && c.Identities != nil && !slices.Contains(c.Identities, EtcdClient):
		lines = append(lines, etcdEdits, withoutEtcd, withEtcd)
	default:
		lines = append(lines, withoutEtcd)
	}

	const (
		adopt   = "adopt every node, and then run this again without --verify-kubelets=false."
		backOut = "run `spirelet leave --to-kubeadm` on every node, and then run this again with --undo."
	)
	switch {
	case c.Undo:
		return append(lines, "  spirelet control-plane unprepare    # on each control-plane host", "  spirelet-server cluster remove    # on the server")
	case c.After.verifiesKubelets:
		return lines
	case c.Before.verifiesKubelets:
		return append(lines, "To back out, "+backOut)
	case c.Before.trustsRoot:
		return append(lines, "To go on, "+adopt, "To back out, "+backOut)
	}
	return append(lines, "Next, "+adopt)
}
