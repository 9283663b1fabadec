package health

import (
	"cmp"
	"errors"
	"io/fs"
	"net/http"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeapi"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/host"
)

const (
	day = 24 * time.Hour

	// Some filesystems refuse writes before their last block is used.
	fullDisk = 1 << 20
	lowDisk  = 100 << 20
	// maxSkew is how far clocks may differ, and how far ahead a certificate may be dated, before that is a fault.
	maxSkew      = 30 * time.Second
	rootWarning  = 180 * day
	backupMaxAge = 30 * day

	syncClock = "synchronise this host's clock with NTP; `timedatectl` shows whether it is"
)

func checkDisk(f Facts) diagnosis.Result {
	const makeRoom = "free some space there; SPIRE then goes on by itself"
	switch d := f.disk; {
	case d.err != nil:
		return diagnosis.Skipped.Because("%v", d.err)
	case d.readOnly:
		return diagnosis.Failed.Because("the filesystem of %s is read-only", layout.ServerStateDir).WithRemedy("look for I/O errors in `journalctl -k`, and repair the filesystem")
	case d.full():
		return diagnosis.Failed.Because("the filesystem of %s is full", layout.ServerStateDir).WithRemedy(makeRoom)
	case d.free < lowDisk:
		return diagnosis.Warning.Because("the filesystem of %s has only %d MiB free", layout.ServerStateDir, d.free>>20).WithRemedy("free some space there")
	}
	return diagnosis.OK.Because("%d MiB are free", f.disk.free>>20)
}

func checkClock(f Facts) diagnosis.Result {
	skewed := f.cluster.skew.Abs() > maxSkew
	switch {
	case f.synchronised && skewed:
		return diagnosis.Warning.Because("this host's clock is synchronised, and the API server's is %v off", f.cluster.skew.Abs()).WithRemedy("synchronise the control plane's clocks with NTP")
	case f.synchronised:
		return diagnosis.OK.Because("the kernel says that it is synchronised")
	case skewed:
		return diagnosis.Failed.Because("this host's clock is not synchronised, and is %v off the API server's", f.cluster.skew.Abs()).WithRemedy(syncClock)
	case f.rootErr == nil && f.datedAhead(f.roots.Active):
		return diagnosis.Failed.Because("this host's clock says %s, which is before its root was made", stamp(f.now)).WithRemedy(syncClock)
	case f.clockErr != nil:
		return diagnosis.Skipped.Because("the kernel does not say whether it is synchronised: %v", f.clockErr)
	}
	return diagnosis.Warning.Because("the kernel says that this host's clock is not synchronised").WithRemedy(syncClock)
}

func checkRoot(f Facts) diagnosis.Result {
	if f.rootErr != nil {
		return diagnosis.Failed.Because("%v", f.rootErr).WithRemedy("restore this server from a backup: see docs/how-to/backup.md")
	}
	const replace = "check this host's clock; if it is right, nodes cannot learn another root from this server, so set it up anew with `spirelet-server init`, and join them again"
	root := f.roots.Active
	left := root.NotAfter.Sub(f.now)
	switch {
	case (left < rootWarning || f.datedAhead(root)) && checkClock(f).Failed():
		return causedBy("clock")
	case f.datedAhead(root):
		return diagnosis.Failed.Because("the root is not valid until %s", stamp(root.NotBefore)).WithRemedy(replace)
	case left <= 0:
		return diagnosis.Failed.Because("the root expired at %s", stamp(root.NotAfter)).WithRemedy(replace)
	case left >= rootWarning:
		return diagnosis.OK.Because("it lasts until %s", root.NotAfter.Format(time.DateOnly))
	}
	expiring := diagnosis.Warning.Because("the root expires in %d days, and every certificate with it", left/day)
	switch {
	case f.settings.ExistingSPIRE:
		return expiring.WithRemedy("replace your UpstreamAuthority's root: see docs/how-to/existing-spire.md")
	case f.roots.Next != nil || f.roots.Old != nil:
		return expiring.WithRemedy("for the next step of its replacement, run: spirelet-server ca status")
	}
	return expiring.WithRemedy("to begin its replacement, run: spirelet-server root add")
}

func checkPolicy(f Facts) diagnosis.Result {
	fix := "fix " + layout.PolicyFile + ", then run: spirelet-server policy check"
	switch {
	case f.policy == nil:
		return diagnosis.Failed.Because("%v", f.policyErr).WithRemedy("%s", fix)
	case f.policyErr != nil:
		return diagnosis.Failed.Because("the last good policy is in force: %v", f.policyErr).WithRemedy("%s", fix)
	case f.clusterCAErr != nil:
		return diagnosis.Failed.Because("no node can attest without the cluster CA: %v", f.clusterCAErr).
			WithRemedy("copy a control plane's %s to %s, without its key", layout.ClusterCAFile, f.policy.Cluster.CAFile)
	case f.agentTTLWarning != "":
		return diagnosis.Warning.Because("SPIRE's configuration does not suit the policy's lifetimes").WithRemedy("%s", f.agentTTLWarning)
	}
	return diagnosis.OK.Because("it has %d nodes and %d pools", len(f.policy.Nodes), len(f.policy.Pools))
}

func checkSPIRE(f Facts) diagnosis.Result {
	switch {
	case f.spireErr == nil && f.entryCacheWarning != "":
		return diagnosis.Warning.Because("%s", f.entryCacheWarning).WithRemedy("%s", host.EntryCacheRemedy)
	case f.spireErr == nil:
		return diagnosis.OK.Because("it answers")
	// SPIRE cannot start with any of these.
	case checkDisk(f).Failed():
		return causedBy("disk")
	case checkRoot(f).Failed():
		return causedBy("root")
	case f.policy == nil:
		return causedBy("policy")
	case f.datastoreErr != nil:
		return causedBy("datastore")
	case f.settings.ExistingSPIRE:
		return diagnosis.Failed.Because("%v", f.spireErr).WithRemedy("start your SPIRE server, and check that %s leads to its admin socket", layout.AdminSocket)
	}
	return diagnosis.Failed.Because("%v", f.spireErr).WithRemedy("`journalctl -u %s` says why; then run: systemctl restart %[1]s", layout.ServerUnit)
}

func checkDatastore(f Facts) diagnosis.Result {
	onDisk := f.settings.Database == ""
	switch {
	case f.datastoreErr == nil && f.spireErr != nil:
		return diagnosis.Skipped.Because("SPIRE does not answer")
	case f.datastoreErr == nil:
		return diagnosis.OK.Because("it takes writes")
	case onDisk && checkDisk(f).Failed():
		return causedBy("disk")
	case onDisk:
		return diagnosis.Failed.Because("it takes no writes: %v", f.datastoreErr).WithRemedy("see SPIRE's errors in %s", f.journal())
	}
	return diagnosis.Failed.Because("it takes no writes: %v", f.datastoreErr).
		WithRemedy("%s", cmp.Or(hint.Of(f.datastoreErr), "check that PostgreSQL runs, is the primary and has disk space; SPIRE then goes on by itself"))
}

func checkSigningCA(f Facts) diagnosis.Result {
	switch {
	case f.spireErr != nil:
		return diagnosis.Skipped.Because("SPIRE does not answer")
	case f.signErr == nil && !f.datedAhead(f.signing) && !f.datedAhead(f.serving...):
		return diagnosis.OK.Because("it is valid now, and until %s", f.signing.NotAfter.Format(time.DateOnly))
	case checkClock(f).Failed():
		return causedBy("clock")
	case checkRoot(f).Failed():
		return causedBy("root")
	case f.signErr != nil && checkDisk(f).Failed():
		return causedBy("disk")
	case f.signErr != nil:
		return diagnosis.Failed.Because("SPIRE signs nothing: %v", f.signErr).WithRemedy("see SPIRE's errors in %s", f.journal())
	case f.NeedsRestart():
		return diagnosis.Failed.Because("no node can connect, because SPIRE's own certificate is not valid yet: this host's clock was ahead when it was made").
			WithRemedy("systemd restarts SPIRE within half a minute; without systemd, restart it yourself")
	}
	ahead := diagnosis.Failed.Because("no node can join or renew, because the signing CA is not valid until %s: this host's clock was ahead when it was made, or is behind now", stamp(f.signing.NotBefore))
	return ahead.WithRemedy("if the time is %s now, run: spirelet-server ca renew", f.now.UTC().Format("2006-01-02 15:04 MST"))
}

func checkAdmission(f Facts) diagnosis.Result {
	// Only the text of a denial names the admission policy.
	const ourDenial = "ValidatingAdmissionPolicy '" + layout.NoCSRPolicy + "'"
	const apply = "run: spirelet-server cluster apply"
	switch answer := f.cluster.answer; {
	case !f.cluster.asked:
		return diagnosis.Skipped.Because("the API server has not been asked")
	case answer == nil:
		return diagnosis.Failed.Because("the cluster takes CSRs from nodes, so a node's certificate can be traded for one that lasts a year").WithRemedy(apply)
	case strings.Contains(answer.Error(), ourDenial):
		return diagnosis.OK.Because("the cluster refuses CSRs from nodes")
	case kubeapi.Code(answer) == http.StatusForbidden:
		return diagnosis.Warning.Because("CSRs from nodes are refused, but not by our policy: %v", answer).WithRemedy(apply)
	case f.cluster.skew.Abs() > maxSkew:
		return causedBy("clock")
	case kubeapi.Code(answer) == http.StatusUnauthorized:
		return diagnosis.Warning.Because("the API server does not accept certificates under the root").WithRemedy("make it trust the root: see docs/start/adopt.md")
	default:
		return diagnosis.Skipped.Because("%v", answer)
	}
}

func checkRevocations(f Facts) diagnosis.Result {
	switch r := f.revocations; {
	case r == nil:
		return diagnosis.Skipped.Because("this needs SPIRE's datastore and a kubeconfig")
	case r.err != nil:
		return diagnosis.Skipped.Because("%v", r.err)
	case len(r.differ) > 0:
		return diagnosis.Failed.Because("the cluster may let revoked machines in, because these are missing or out of date: %s", strings.Join(r.differ, ", ")).
			WithRemedy("run: spirelet-server cluster apply")
	default:
		return diagnosis.OK.Because("the cluster denies all %d revoked names", r.revoked)
	}
}

func checkBackup(f Facts) diagnosis.Result {
	const backUp = "put a passphrase in /root/passphrase, and afterwards move both files off this host; run: spirelet-server backup /root/spirelet.backup --passphrase-file /root/passphrase"
	switch age := f.now.Sub(f.backup.Time); {
	case f.settings.ExistingSPIRE:
		return diagnosis.Skipped.Because("this SPIRE is your own")
	case errors.Is(f.backupErr, fs.ErrNotExist):
		return diagnosis.Warning.Because("this server has no record of a backup").WithRemedy(backUp)
	case f.backupErr != nil:
		return diagnosis.Warning.Because("%v", f.backupErr).WithRemedy("%s", cmp.Or(hint.Of(f.backupErr), backUp))
	case f.rootErr == nil && !f.backup.Has(identity.CertDigest(cmp.Or(f.roots.Next, f.roots.Active))):
		return diagnosis.Warning.Because("the last backup lacks the newest root").WithRemedy(backUp)
	case (age < -maxSkew || age > backupMaxAge) && checkClock(f).Failed():
		return causedBy("clock")
	case age < -maxSkew:
		return diagnosis.Warning.Because("the last backup is dated %s, so its age is not known", stamp(f.backup.Time)).WithRemedy(backUp)
	case age > backupMaxAge:
		return diagnosis.Warning.Because("the last backup is %d days old", age/day).WithRemedy(backUp)
	}
	return diagnosis.OK.Because("the last one was made at %s", stamp(f.backup.Time))
}

func (f Facts) journal() string {
	if f.settings.ExistingSPIRE {
		return "its log"
	}
	return "`journalctl -u " + layout.ServerUnit + "`"
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }
