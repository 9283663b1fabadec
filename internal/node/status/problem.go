package status

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
)

// The codes of problems. A refusal by the server keeps the server's code.
const (
	CodeNotJoined          = "not-joined"
	CodeDaemonDown         = "daemon-down"
	CodeCredentialMissing  = "credential-missing"
	CodeCredentialExpired  = "credential-expired"
	CodeCredentialExpiring = "credential-expiring"
	CodeRenewalOverdue     = "renewal-overdue"
	CodeAttestationFailed  = "attestation-failed"
	CodeAttestationPending = "attestation-pending"
	CodeNameChanged        = "name-changed"
	CodeInvalidSVID        = "invalid-svid"
	CodeAPIRefused         = "api-refused"
	CodeAPIUnreachable     = "api-unreachable"
	CodeWriteFailed        = "write-failed"
	CodeAgentUnavailable   = "agent-unavailable"
	CodeClusterUnconfirmed = "cluster-unconfirmed"
	CodeFileMode           = "file-mode"
	CodeIdentityFailed     = "identity-failed"
	CodeIdentityWithdrawn  = "identity-withdrawn"
	CodeOutputInvalid      = "output-invalid"
	CodeOutputFailed       = "output-failed"
	CodeReloadFailed       = "reload-failed"
	CodeKubeletStale       = "kubelet-stale"
	CodeRestartPending     = "restart-pending"
	CodeUnknownCA          = "unknown-ca"
	CodeFolderLost         = "folder-lost"
	CodeReset              = "reset"
	CodeKubeletDown        = "kubelet-down"
	CodeKubeProxyDown      = "kube-proxy-down"
	CodeCredentialRefused  = "credential-refused"
	CodeClusterUnreachable = "cluster-unreachable"
	CodeNodeMissing        = "node-missing"
	CodeAddressNotGranted  = "address-not-granted"
	CodeAPIDenied          = "api-denied"
	CodeAuthorizerFailed   = "authorizer-failed"
	CodeAuthorizerUnused   = "authorizer-unused"
	CodeDenialStopped      = "denial-stopped"
	CodeDenyListStale      = "deny-list-stale"
	CodeDenyListOverflow   = "deny-list-overflow"
	CodeSiteAuthorizers    = "site-authorizers"
)

const seeLogs = "see the other problems here, and `journalctl -u " + layout.AgentUnit + " -u " + layout.DaemonUnit + "`"

// remedies says what to do about each code. CodeFileMode has none, because its error always has a hint.
var remedies = map[string]string{
	CodeNotJoined:          "run the line that `spirelet-server join-command` prints",
	CodeDaemonDown:         "see `systemctl status " + layout.DaemonUnit + "`",
	CodeCredentialMissing:  seeLogs,
	CodeCredentialExpired:  seeLogs,
	CodeCredentialExpiring: seeLogs,
	CodeRenewalOverdue:     seeLogs,
	CodeAttestationFailed:  "run `spirelet doctor`; the check is retried by itself",
	CodeAttestationPending: "wait: it takes seconds, or up to two minutes with a slow TPM or a busy server",
	CodeNameChanged:        "give the machine its old name in the policy, or run `spirelet leave` and join again",
	CodeInvalidSVID:        "check this machine's clock, and see `journalctl -u " + layout.AgentUnit + "`",
	CodeAPIRefused:         "check that the API server's client CA file is " + layout.APIServerCAFile,
	CodeAPIUnreachable:     "the old certificate stays until the API server answers or it expires",
	CodeWriteFailed:        "free some space or make the disk writable; the write is retried by itself",
	CodeAgentUnavailable:   "see `journalctl -u " + layout.AgentUnit + "`",
	CodeClusterUnconfirmed: "check the cluster section of the policy; the node keeps the old values until the new ones work",
	CodeIdentityFailed:     "see `journalctl -u " + layout.DaemonUnit + "`; it is tried again by itself",
	CodeIdentityWithdrawn:  "grant it again in the policy, or take its outputs out of " + layout.ConfigFile + " and delete its file in " + layout.IdentityDir,
	CodeOutputInvalid:      "fix " + layout.ConfigFile + ", then run `spirelet config apply`",
	CodeOutputFailed:       "it is tried again by itself; `spirelet config check` tests the settings",
	CodeReloadFailed:       "the new content is in place, and the reload is tried again by itself",
	CodeKubeletStale:       "run `systemctl restart kubelet`; if that does not help, run `spirelet doctor`",
	CodeRestartPending:     "fix what blocks the restart, or restart it yourself: see docs/how-to/replace-ca.md",
	CodeUnknownCA:          "to drop it, run the line from `spirelet-server join-command --control-plane` here",
	CodeFolderLost:         "the daemon restarts itself to get it back; find out what deletes it",
	CodeReset:              "run the line that `spirelet-server join-command` prints, or `spirelet leave`",
	CodeKubeletDown:        "see `systemctl status kubelet` and `journalctl -u kubelet`",
	CodeKubeProxyDown:      "see this node's pod in `kubectl -n kube-system get pods -o wide -l " + layout.KubeProxyLabel + "=true`, and its log",
	CodeCredentialRefused:  "check that the API server's client CA file is " + layout.APIServerCAFile,
	CodeClusterUnreachable: "check the network, and the API servers",
	CodeNodeMissing:        "run `systemctl restart kubelet`, which registers it again",
	CodeAddressNotGranted:  "give the kubelet --node-ip with a granted address",
	CodeAPIDenied:          "see `spirelet-server nodes` on the server",
	CodeAuthorizerFailed:   "check that the disk is writable, and see the API server's log; after a change of the kinds of authorizer, restart it",
	CodeAuthorizerUnused:   "run `spirelet-server kubeadm-config --running > cluster.yaml`, and the steps that it prints",
	CodeDenialStopped:      "to deny again, run the line from `spirelet-server join-command --control-plane` here",
	CodeDenyListStale:      "on the server, see `systemctl status " + layout.SyncUnit + "` and run `spirelet-server doctor`",
	CodeDenyListOverflow:   "finish the adoption and run `spirelet-server enforce`; other entries go when their certificates expire, so a shorter client lifetime makes room",
	CodeSiteAuthorizers:    "fix " + layout.SiteAuthorizersFile + "; the last good authorizers stay in force. See docs/design/node.md#the-sites-authorizers",
}

// Remedy returns what to do about a code.
func Remedy(code string) string { return remedies[code] }

// IsDownstream reports whether a code is about a user of the certificates: the kubelet, kube-proxy or the cluster. A
// join ignores these codes while it waits for the certificates.
func IsDownstream(code string) bool {
	return slices.Contains([]string{
		CodeReset, CodeKubeletDown, CodeKubeletStale, CodeKubeProxyDown, CodeCredentialRefused, CodeClusterUnreachable, CodeNodeMissing, CodeAddressNotGranted,
	}, code)
}

// Problem is something wrong, and what to do about it.
type Problem struct {
	Code    string `json:"code"`
	Message string `json:"message"`
	Remedy  string `json:"remedy"`
}

// NewProblem returns a problem with its code's remedy.
func NewProblem(code, message string) Problem { return Problem{code, message, remedies[code]} }

// FromError makes a problem of err. A hint on err replaces the code's remedy.
func FromError(code string, err error) Problem {
	return Problem{code, err.Error(), cmp.Or(hint.Of(err), remedies[code])}
}

// Err returns the problem as an error with a hint.
func (p Problem) Err() error {
	return hint.Wrap(fmt.Errorf("%s (%s)", p.Message, p.Code), "%s", p.Remedy)
}
