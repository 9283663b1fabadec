// Package layout defines the paths, unit names and labels that spirelet uses on a host.
package layout

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
)

// Settings.
const (
	ConfigDir  = "/etc/spirelet"
	ConfigFile = ConfigDir + "/config.yaml"
	PolicyFile = ConfigDir + "/policy.yaml"
)

// What a node keeps on disk.
const (
	StateDir = "/var/lib/spirelet"
	// StateFile exists from the first write of join to the last step of leave.
	StateFile = StateDir + "/state.json"
	// JournalFile exists while a join is unfinished.
	JournalFile = StateDir + "/join.json"
	// BundleFile holds the SPIRE roots against which the node verifies its server.
	BundleFile = StateDir + "/spire-bundle.pem"
	// KnownCAsFile names the roots and cluster CAs that the node has been told of.
	KnownCAsFile = StateDir + "/known-cas.json"
	// HostKeyFile is a cloud machine's. It outlives leave, because the server has pinned it.
	HostKeyFile = StateDir + "/host-key.json"
	// OwnerFile names the machine that all these files belong to.
	OwnerFile = StateDir + "/owner.json"
	// BinaryLink leads to the installed binary, so that kubeconfigs and
	// kube-proxy's pod can name one path on every node.
	BinaryLink = StateDir + "/bin/spirelet"

	KubeletDir         = StateDir + "/kubelet"
	KubeletClientFile  = KubeletDir + "/client.pem"
	KubeletServingFile = KubeletDir + "/serving.pem"
	KubeletCAFile      = KubeletDir + "/ca.crt"
	// KubeletClientCAFile holds the CAs against which the kubelet verifies its clients.
	KubeletClientCAFile = KubeletDir + "/client-ca.crt"
	// KubeletAddressFile exists once the daemon has had to hold the kubelet to a granted address.
	KubeletAddressFile = KubeletDir + "/node-ip.env"

	KubeProxyDir        = StateDir + "/kube-proxy"
	KubeProxyClientFile = KubeProxyDir + "/client.pem"
	KubeProxyCAFile     = KubeProxyDir + "/ca.crt"
	KubeProxyKubeconfig = KubeProxyDir + "/kubeconfig"

	// IdentityDir holds the identities that the policy names.
	IdentityDir = StateDir + "/identities"
)

// DMIDir is where the firmware describes the machine.
const DMIDir = "/sys/class/dmi/id"

// What a node keeps until it reboots.
const (
	RunDir   = "/run/spirelet"
	TPMDir   = RunDir + "/tpm"
	AgentDir = RunDir + "/spire"
	// AgentExpectedFile's modification time says until when the daemon waits for the agent's
	// attestation.
	AgentExpectedFile = AgentDir + "/expected"
	// AgentRefusedFile exists from a refusal of the agent until its next start.
	AgentRefusedFile = RunDir + "/agent-refused"
	// OwnerConfirmedFile says that OwnerFile has been checked in this boot.
	OwnerConfirmedFile = RunDir + "/owner-confirmed"
	WorkloadSocket     = RunDir + "/workload/agent.sock"
	StatusSocket       = RunDir + "/daemon/status.sock"
	DaemonLock         = RunDir + "/daemon/lock"
	LoadedDir          = RunDir + "/daemon/loaded" // what each running component has read of its CA file and kubeconfig
	JoinLock           = RunDir + "/join.lock"
	JoinConfigFile     = RunDir + "/kubeadm-join.yaml"
)

// The server host.
const (
	ServerConfigFile = ConfigDir + "/server.conf"
	ServerStateDir   = "/var/lib/spirelet-server"
	ServerRunDir     = "/run/spirelet-server"
	AdminSocket      = ServerRunDir + "/admin.sock"

	// ServerEnvironmentFile holds the server's cloud credentials. Its unit names it too.
	ServerEnvironmentFile = ConfigDir + "/server.env"

	ServerSettingsFile = ServerStateDir + "/server.json"
	RootCertFile       = ServerStateDir + "/root.crt"
	RootKeyFile        = ServerStateDir + "/root.key"
	// These exist while the root or the cluster CA is being replaced.
	NextRootCertFile    = ServerStateDir + "/next-root.crt"
	NextRootKeyFile     = ServerStateDir + "/next-root.key"
	OldRootCertFile     = ServerStateDir + "/old-root.crt"
	RevokedRootCertFile = ServerStateDir + "/revoked-root.crt"
	ClusterCAChangeFile = ServerStateDir + "/cluster-ca-change.json"

	ActivityFile = ServerStateDir + "/activity.json"
	// The password, in the format of PostgreSQL's .pgpass, and the CAs of the database's certificate.
	DatabasePasswordFile = ServerStateDir + "/database.pgpass"
	DatabaseCAFile       = ServerStateDir + "/database-ca.crt"
	// RecordsFile is this server's copy of the datastore's revocations and pinned keys.
	RecordsFile = ServerStateDir + "/records.json"
	// StagedEntriesFile holds a backup's or a former datastore's entries, until the next start.
	StagedEntriesFile = ServerStateDir + "/staged-entries.json"
	// LastGoodPolicyFile serves a server that starts while the policy is broken.
	LastGoodPolicyFile = ServerStateDir + "/last-good-policy.yaml"
)

// Files of kubeadm and the kubelet, and ours among them.
const (
	KubernetesDir     = "/etc/kubernetes"
	AdminKubeconfig   = "/etc/kubernetes/admin.conf"
	KubeletKubeconfig = "/etc/kubernetes/kubelet.conf"
	KubeletConfigFile = "/var/lib/kubelet/config.yaml"
	ClusterCAFile     = "/etc/kubernetes/pki/ca.crt"
	ClusterCAKeyFile  = "/etc/kubernetes/pki/ca.key"
	APIServerManifest = "/etc/kubernetes/manifests/kube-apiserver.yaml"
	PKIDir            = "/etc/kubernetes/pki"
	ManifestDir       = "/etc/kubernetes/manifests"
	BootstrapConfig   = "/etc/kubernetes/bootstrap-kubelet.conf"
	// KubeletCertDir is where a kubelet keeps the certificates that it rotates itself.
	KubeletCertDir = "/var/lib/kubelet/pki"
	// APIServerCAFile holds the cluster CA and the SPIRE roots. It lies under
	// pki, which kubeadm mounts into the API server's pod.
	APIServerCAFile = "/etc/kubernetes/pki/spirelet/ca-bundle.crt"
	// KubeletDropIn sorts after kubeadm's 10-kubeadm.conf.
	KubeletDropIn = UnitDir + "/" + KubeletUnit + ".d/50-spirelet.conf"
)

// systemd.
const (
	UnitDir     = "/etc/systemd/system"
	DaemonUnit  = "spirelet.service"
	AgentUnit   = "spirelet-spire.service"
	ServerUnit  = "spirelet-server.service"
	SyncUnit    = "spirelet-sync.service"
	KubeletUnit = "kubelet.service"
	// OutputsDropIn opens the daemon's sandbox as far as its outputs need.
	OutputsDropIn = UnitDir + "/" + DaemonUnit + ".d/50-outputs.conf"
)

// ReloadUnit returns the transient unit that runs an output's reload command.
func ReloadUnit(output string) string { return "spirelet-reload-" + output + ".service" }

// ReloadRecord returns the file that records an output's content at its last reload.
func ReloadRecord(output string) string { return StateDir + "/outputs/" + output + ".json" }

// Objects in the cluster that nodes know of.
const (
	// KubeProxyLabel, set to "true", moves a node from kubeadm's kube-proxy to ours.
	KubeProxyLabel     = "spirelet/kube-proxy"
	KubeProxyDaemonSet = "spirelet-kube-proxy"
	NoCSRPolicy        = "spirelet-no-csr"
	// CAReportAnnotation is where a node says which CAs it trusts and depends on.
	CAReportAnnotation = "spirelet/cas"
	// ReadyCondition is the Node condition that shows `spirelet status`.
	ReadyCondition = "SpireletReady"
	// RestartLock is the ConfigMap by which API servers restart one at a time.
	RestartLock = "spirelet-api-server-restart"
)

// CredentialFile returns the PEM file of a role.
func CredentialFile(role identity.Role) string {
	switch role {
	case identity.KubeletClient:
		return KubeletClientFile
	case identity.KubeletServing:
		return KubeletServingFile
	case identity.KubeProxy:
		return KubeProxyClientFile
	}
	return IdentityDir + "/" + string(role) + ".pem"
}

// Root is the folder that stands for "/". Only tests set it.
type Root string

// RootFromEnv returns the root that a test of a whole command asked for.
func RootFromEnv() Root { return Root(os.Getenv("SPIRELET_TEST_ROOT")) }

// Path returns where one of this package's paths lies under the root.
func (r Root) Path(path string) string { return filepath.Join(string(r), path) }

// Has reports whether something is at one of this package's paths.
func (r Root) Has(path string) bool {
	_, err := os.Stat(r.Path(path))
	return err == nil
}

// FindSPIRE returns the path of spire-agent or spire-server. Our own copy goes
// first, because PATH may lead to the SPIRE that serves the host's pods.
func FindSPIRE(program string) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	dir := filepath.Dir(self)
	private := filepath.Join(dir, "..", "lib", "spirelet", program)
	for _, candidate := range []string{private, filepath.Join(dir, program), program} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", hint.Wrap(fmt.Errorf("%s is not at %s, in %s or on PATH", program, private, dir),
		"install spirelet from its package or with `make install`; both include SPIRE")
}
