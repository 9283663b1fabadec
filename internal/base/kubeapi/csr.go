package kubeapi

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"net/http"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// CSRPath is the collection of CertificateSigningRequests.
const CSRPath = "/apis/certificates.k8s.io/v1/certificatesigningrequests"

const clientSigner = "kubernetes.io/kube-apiserver-client-kubelet"

// CSR is the part of a CertificateSigningRequest that spirelet uses.
type CSR struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Metadata   struct {
		Name         string `json:"name,omitempty"`
		GenerateName string `json:"generateName,omitempty"`
	} `json:"metadata"`
	Spec struct {
		Request    []byte   `json:"request"`
		SignerName string   `json:"signerName"`
		Usages     []string `json:"usages"`
	} `json:"spec"`
	Status struct {
		Certificate []byte `json:"certificate"`
		Conditions  []struct {
			Type    string `json:"type"`
			Message string `json:"message"`
		} `json:"conditions"`
	} `json:"status,omitzero"`
}

// KubeletSubject is the subject of the client certificate that kubeadm gives a node.
func KubeletSubject(node string) pkix.Name {
	return pkix.Name{CommonName: identity.NodeUserPrefix + node, Organization: []string{"system:nodes"}}
}

// KubeletCSR returns the request that a bootstrapping kubelet sends for a client certificate.
func KubeletCSR(node string, key crypto.Signer) (Request, error) {
	return newCSR(node, key, clientSigner, "client auth")
}

func newCSR(node string, key crypto.Signer, signer, usage string) (Request, error) {
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{Subject: KubeletSubject(node)}, key)
	if err != nil {
		return Request{}, err
	}
	csr := CSR{APIVersion: "certificates.k8s.io/v1", Kind: "CertificateSigningRequest"}
	csr.Metadata.GenerateName = "node-csr-"
	csr.Spec.Request = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
	csr.Spec.SignerName = signer
	csr.Spec.Usages = []string{"digital signature", usage}
	body, err := json.Marshal(csr)
	return Request{Method: http.MethodPost, Path: CSRPath, Body: body}, err
}

// DryRunCSR returns a request that asks whether its sender may send the node's CSR.
func DryRunCSR(node string) (Request, error) { return dryRun(node, clientSigner, "client auth") }

// DryRunServingCSR is DryRunCSR for a serving certificate, which only the policy against CSRs denies. The policy
// of `enforce` denies a client's CSR too, and of two denials the API server reports one at random.
func DryRunServingCSR(node string) (Request, error) {
	return dryRun(node, "kubernetes.io/kubelet-serving", "server auth")
}

func dryRun(node, signer, usage string) (Request, error) {
	key, err := identity.NewKey()
	if err != nil {
		return Request{}, err
	}
	request, err := newCSR(node, key, signer, usage)
	request.Path += "?dryRun=All"
	return request, err
}
