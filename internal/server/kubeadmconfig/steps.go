package kubeadmconfig

import (
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/spirelet/spirelet/internal/base/layout"
)

// Settings say which of spirelet's features a configuration has turned on, and how etcd is set up.
// Steps compares the Settings before and after an edit to choose the commands that it prints.
type Settings struct {
	trustsRoot, verifiesKubelets bool
	stackedEtcd, etcdTrustsRoot  bool
	etcdPodTrustsRoot            bool
	denies, ownAuthorizers       bool
	prepareArgs                  []string
}

// Settings returns the configuration's current Settings, so the result changes with Edit.
// For a running cluster, call Running.Check first, which reads etcd's mirror pods.
func (c *Config) Settings() Settings {
	return Settings{
		trustsRoot:        c.apiServer().get(clientCAFlag).String() == layout.APIServerCAFile,
		verifiesKubelets:  c.VerifiesKubelets(),
		denies:            Denies(c.apiServer().flags()),
		ownAuthorizers:    c.hasOwnAuthorizers(),
		prepareArgs:       c.PrepareArgs(),
		stackedEtcd:       c.hasLocalEtcd(),
		etcdTrustsRoot:    c.localEtcd().get(etcdTrustFlag).String() == c.etcdTrustFile(),
		etcdPodTrustsRoot: c.etcdPodTrustsRoot,
	}
}

// rewritesEtcd reports whether the steps for an edit of these settings write etcd's manifest anew.
// The stored configuration may be ahead of the manifests, so etcd's mirror pods count too, and so does an --identity that changes nothing.
func (s Settings) rewritesEtcd(o Options) bool {
	return s.stackedEtcd && (s.etcdTrustsRoot || s.etcdPodTrustsRoot || o.Identities != nil)
}

// Change is an edit of a configuration, for which an operator needs the steps.
type Change struct {
	Options
	Before, After Settings
	// Running is set if Before is what a cluster stores.
	Running bool
	// Prepared is set if every control-plane host is known to have the API server's files.
	Prepared bool
	// File is where the edited configuration is saved.
	File string
	// Prepare is the command that writes the API server's files, or "" away from the server.
	Prepare string
}

// Steps returns what to do next. Each indented line is a command that works when pasted.
func (c Change) Steps() string {
	file := quote(c.File)
	var lines []string
	switch {
	case c.Running || c.Undo:
		lines = c.applySteps(file)
	case len(c.Identities) > 0:
		return "A new cluster cannot start from this: a host gets its SVIDs once it has joined. Leave --identity out until then.\n"
	case c.Identities != nil && c.Before.trustsRoot: // the saved file of a cluster whose API servers have lost their SVIDs
		lines = append(c.listFiles("each control-plane host"),
			"  kubeadm init phase control-plane all --config "+file+"    # on each control-plane host, with your InitConfiguration and its patches")
	default:
		lines = slices.Concat(
			[]string{"  kubeadm init phase certs ca --config " + file},
			c.prepare("the control-plane host", c.After.prepareArgs),
			[]string{
				"  kubeadm init --config " + file,
				"  spirelet-server cluster apply --kubeadm-config " + file + "    # on the server",
			})
	}
	return "With the output in " + file + " on a control-plane host, run these in order:\n" + strings.Join(lines, "\n") + "\n"
}

// quote makes text one word for a shell, and keeps it on one line.
func quote(text string) string {
	if strings.ContainsFunc(text, unicode.IsControl) {
		escaped := strconv.Quote(text)
		return "$'" + strings.ReplaceAll(escaped[1:len(escaped)-1], "'", `\'`) + "'"
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

// patches is only for an upgrade. With --config, kubeadm takes them from the InitConfiguration.
func (c Change) patches() string {
	if c.Patches.Dir == "" {
		return ""
	}
	return " --patches " + quote(c.Patches.Dir)
}

// prepare writes the API server's files. On a running cluster it needs no arguments, since it reads the manifest.
func (c Change) prepare(where string, args []string) []string {
	var words string
	for i := 0; i < len(args); i += 2 {
		words += " " + args[i] + " " + quote(args[i+1])
	}
	line := "  " + c.Prepare + words + "    # on " + where
	if c.Prepare == "" {
		if words != "" {
			words = ", with" + words + " added"
		}
		line = "On " + where + ", run the line that `spirelet-server join-command --control-plane` prints on the server" + words + ". Then:"
	}
	return append([]string{line}, c.listFiles(where)...)
}

// listFiles fails on a host whose API server would not start, such as one that an earlier spirelet has prepared.
func (c Change) listFiles(where string) []string {
	if !c.After.denies {
		return nil
	}
	files := layout.AuthorizationFile + " " + layout.DenyKubeconfig
	if c.After.ownAuthorizers {
		files += " " + layout.SiteAuthorizersFile
	}
	return []string{"  ls " + files + "    # on " + where + "; if one is missing, stop, upgrade spirelet there, and prepare it again"}
}

func (c Change) applySteps(file string) (lines []string) {
	const inTurn = "    # on each control-plane host in turn"
	upgrade := "  kubeadm upgrade node phase control-plane --certificate-renewal=false" + c.patches()
	withEtcd, withoutEtcd := upgrade+inTurn, upgrade+" --etcd-upgrade=false"+inTurn

	// Before the upload, since from then on any `kubeadm upgrade` puts the flags on a host.
	if c.After.denies && (!c.Prepared || !c.Before.trustsRoot) {
		lines = append(c.prepare("each control-plane host", nil), "  spirelet-server cluster apply    # on the server")
	}
	if c.After.etcdTrustsRoot && !c.Before.etcdTrustsRoot {
		lines = append(lines, "  spirelet control-plane prepare-etcd    # on each control-plane host")
	}
	if !c.Running {
		lines = append(lines, "  kubeadm upgrade diff $(kubeadm version -o short)    # on each control-plane host: what it shows will be lost, unless you use --running")
	}
	lines = append(lines, "  kubeadm init phase upload-config kubeadm --config "+file+"    # on one control-plane host")

	// etcd must trust the root before its API server shows an SVID, and until that has stopped.
	switch {
	case c.After.etcdTrustsRoot:
		lines = append(lines, withEtcd)
	case c.Before.rewritesEtcd(c.Options):
		lines = append(lines, withoutEtcd, withEtcd)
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
