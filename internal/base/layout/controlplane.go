package layout

// Where `kubeadm-config --identity` expects a control plane's outputs. They
// lie in the folder of APIServerCAFile, which the API server's pod mounts.
const (
	controlPlaneDir             = "/etc/kubernetes/pki/spirelet"
	ControllerManagerKubeconfig = controlPlaneDir + "/controller-manager/kubeconfig"
	SchedulerKubeconfig         = controlPlaneDir + "/scheduler/kubeconfig"
	APIServerKubeletClientFile  = controlPlaneDir + "/apiserver-kubelet-client.pem"
	APIServerEtcdClientFile     = controlPlaneDir + "/apiserver-etcd-client.pem"
)

// The API server's authorization file, and the kubeconfig of the webhook that it names. It needs both to start.
const (
	AuthorizationFile = controlPlaneDir + "/authorization.yaml"
	DenyKubeconfig    = controlPlaneDir + "/deny-webhook.kubeconfig"
	// DenyAuthorizer is the name of our authorizer in that file.
	DenyAuthorizer = "spirelet-deny"
	// DenyWebhookURL is where an API server asks about a denied caller. No program can listen on port 0,
	// so the call fails at once, and the caller gets a 500 whose message has this URL.
	DenyWebhookURL = "https://127.0.0.1:0/denied-by-spirelet"
)

// What AuthorizationFile is made from.
const (
	// SiteAuthorizersFile holds the authorizers that follow ours, or is a link to the site's own file. Without it they are Node and RBAC.
	SiteAuthorizersFile = controlPlaneDir + "/site-authorizers.yaml"
	// AuthorizerRecordFile holds the last good deny list and authorizers. The spare outlives the loss of its folder.
	AuthorizerRecordFile = controlPlaneDir + "/authorizer.json"
	AuthorizerSpareFile  = StateDir + "/authorizer.json"
)

// Files of etcd, in kubeadm's certificatesDir.
const (
	EtcdCAName    = "etcd/ca.crt"
	EtcdCAKeyName = "etcd/ca.key"
	// EtcdTrustName is ours: etcd's CA and the SPIRE roots. etcd's pod mounts no other folder.
	EtcdTrustName = "etcd/spirelet-trust.crt"
)

// EtcdClientNames are the certificates with which kubeadm, and an API server on
// kubeadm's certificates, call etcd.
func EtcdClientNames() []string {
	return []string{"etcd/healthcheck-client.crt", "apiserver-etcd-client.crt"}
}

// ControlPlaneLabel is what kubeadm puts on the Node of a control-plane host.
const ControlPlaneLabel = "node-role.kubernetes.io/control-plane"

// ControlPlaneRecordFile names the files that `join --control-plane` received, for `leave` to delete.
const ControlPlaneRecordFile = StateDir + "/control-plane.json"
