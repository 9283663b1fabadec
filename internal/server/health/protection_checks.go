package health

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/cluster"
	"github.com/spirelet/spirelet/internal/server/kubeadmconfig"
)

// maxSyncSilence allows for a change of leader, and for another server's clock.
const maxSyncSilence = time.Minute + maxSkew

// withProtection skips a check until the cluster has answered.
func withProtection(judge func(Facts, *protection) diagnosis.Result) func(Facts) diagnosis.Result {
	return func(f Facts) diagnosis.Result {
		switch p := f.cluster.protection; {
		case p == nil || f.policy == nil:
			return diagnosis.Skipped.Because("no API server has accepted this server's certificate")
		case apierrors.IsForbidden(p.err) && checkAdmission(f).Failed():
			return causedBy("admission-policy")
		case apierrors.IsForbidden(p.err):
			return causedBy("sync")
		case p.err != nil:
			return diagnosis.Skipped.Because("%v", p.err)
		default:
			return judge(f, p)
		}
	}
}

func checkSync(f Facts) diagnosis.Result {
	if p := f.cluster.protection; p != nil && apierrors.IsForbidden(p.err) && !checkAdmission(f).Failed() {
		return diagnosis.Failed.Because("the cluster does not let the sync in: %v", p.err).WithRemedy("run: spirelet-server cluster apply")
	}
	return withProtection(func(f Facts, p *protection) diagnosis.Result {
		switch {
		case p.lease.Holder != "" && p.syncSilence <= maxSyncSilence:
			return diagnosis.OK.Because("it runs, as %.100s", p.lease.Holder)
		case checkClock(f).Failed():
			return causedBy("clock")
		case checkDatastore(f).Failed():
			return causedBy("datastore")
		}
		return diagnosis.Failed.Because("no server's sync runs, so nothing keeps the cluster's deny list and admission policies current").
			WithRemedy("if it stops again, `journalctl -u %s` says why; run: systemctl enable %[1]s; systemctl restart %[1]s", layout.SyncUnit)
	})(f)
}

// reconfigure returns the remedy for an API server's flags. It leaves the verification of kubelets off if no API server has it yet.
func (p *protection) reconfigure() string {
	command := "spirelet-server kubeadm-config --running"
	if len(p.flags) > 0 && !slices.ContainsFunc(slices.Collect(maps.Values(p.flags)), kubeadmconfig.VerifiesKubelets) {
		command += " --verify-kubelets=false"
	}
	return "follow the steps that this prints; run: " + command + " > cluster.yaml"
}

// at returns the addresses of the API servers that match, as text.
func (p *protection) at(match func(apiServer) bool) string {
	var addresses []string
	for _, s := range p.apiServers {
		if match(s) {
			addresses = append(addresses, s.address)
		}
	}
	return strings.Join(addresses, ", ")
}

// okIfAllAnswered is the result of a check that has found no fault.
func (p *protection) okIfAllAnswered(failure func(apiServer) error, ok string) diagnosis.Result {
	for _, s := range p.apiServers {
		if err := failure(s); err != nil {
			return diagnosis.Warning.Because("the API server at %s could not be asked: %v", s.address, err).
				WithRemedy("let this host reach each API server directly, as `revoke` must too")
		}
	}
	return diagnosis.OK.Because("%s", ok)
}

func checkDenyList(f Facts, p *protection) diagnosis.Result {
	if without := p.at(func(s apiServer) bool { return s.listErr == nil && !s.hasList }); without != "" {
		failed := diagnosis.Failed.Because("a revoked machine can still read through the API server at %s, which has no deny list", without)
		lacksFlag := func(flags cluster.Flags) bool { return !kubeadmconfig.Denies(flags) }
		if len(p.flags) < len(p.apiServers) || slices.ContainsFunc(slices.Collect(maps.Values(p.flags)), lacksFlag) {
			return failed.WithRemedy("%s", p.reconfigure())
		}
		return failed.WithRemedy("denying was stopped on that host, until you paste there the line that this prints; run: spirelet-server join-command --control-plane")
	}
	behind := p.at(func(s apiServer) bool { return s.listErr == nil && !s.current })
	switch left := p.list.Fit().LeftOut; {
	case p.listErr != nil:
		return diagnosis.Skipped.Because("%v", p.listErr)
	case behind != "" && checkSync(f).Failed():
		return causedBy("sync")
	case behind != "":
		return diagnosis.Failed.Because("the API server at %s has an older deny list than number %d", behind, p.list.Serial).
			WithRemedy("its host must have joined, and have this release of spirelet; there, run: spirelet status")
	case left.Any() || p.list.Omitted > 0:
		return diagnosis.Failed.Because("the deny list is too long for an API server, which lets some machines in").
			WithRemedy("an entry goes once its certificates have expired; run: spirelet-server prune")
	}
	return p.okIfAllAnswered(func(s apiServer) error { return s.listErr }, fmt.Sprintf("every API server has loaded number %d", p.list.Serial))
}

// checkTokens goes by the flags. Trying would leave a token behind, and would need a pod.
func checkTokens(f Facts, p *protection) diagnosis.Result {
	limit := kubeadmconfig.TokenCap(f.policy.Lifetimes.Client)
	var lax []string
	for _, node := range slices.Sorted(maps.Keys(p.flags)) {
		if kubeadmconfig.LongestToken(p.flags[node]) > limit {
			lax = append(lax, node)
		}
	}
	switch {
	case len(lax) > 0:
		return diagnosis.Failed.Because("a node can get a service account token for more than %s from the API server on %s", yamlfile.Duration(limit), strings.Join(lax, ", ")).
			WithRemedy("%s", p.reconfigure())
	case len(p.flags) < len(p.apiServers):
		return diagnosis.Warning.Because("only %d of %d API servers show their flags in a mirror pod on a control-plane Node", len(p.flags), len(p.apiServers)).
			WithRemedy("see that each host's kubelet runs, and that its Node has the label %s", layout.ControlPlaneLabel)
	}
	return diagnosis.OK.Because("service account tokens end within %s", yamlfile.Duration(limit))
}

func checkNodeRestriction(_ Facts, p *protection) diagnosis.Result {
	if lax := p.at(func(s apiServer) bool { return s.restrictionErr == nil && !s.restrictsNodes }); lax != "" {
		return diagnosis.Failed.Because("the API server at %s runs without NodeRestriction, so any node can change other Nodes, and pass for a control-plane host", lax).
			WithRemedy("%s", p.reconfigure())
	}
	return p.okIfAllAnswered(func(s apiServer) error { return s.restrictionErr }, "every API server keeps a node to its own objects")
}

func checkAdoption(_ Facts, p *protection) diagnosis.Result {
	switch {
	case p.listErr != nil:
		return diagnosis.Skipped.Because("%v", p.listErr)
	case !p.list.Enforce:
		return diagnosis.Warning.Because("the adoption is unfinished: join tokens, and the certificates of nodes that are not adopted, still work").
			WithRemedy("this names the nodes that are left, or else finishes it; run: spirelet-server enforce")
	}
	return diagnosis.OK.Because("only attested machines can join")
}
