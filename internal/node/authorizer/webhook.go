package authorizer

import (
	"bytes"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
)

// denyAuthorizer is our authorizer. The API server neither retries a refused connection nor caches a failure,
// so a caller is denied at once, and let in as soon as the list allows. The timeout is for a firewall that drops the call.
func denyAuthorizer(root layout.Root, expression string) entry {
	return entry{Type: webhookType, Name: layout.DenyAuthorizer, Webhook: &webhook{
		Timeout: "1s", ReviewVersion: "v1", ConditionVersion: "v1", FailurePolicy: "Deny",
		Connection: kubeconfigAt(root.Path(layout.DenyKubeconfig)), Conditions: []condition{{expression}},
	}}
}

const kubeconfigHead = `# spirelet writes this file. The API server does not start without it.
# Nothing may answer this webhook, since its "allowed" would be final. So the CA's key was never stored.
apiVersion: v1
kind: Config
current-context: nobody
contexts: [{name: nobody, context: {cluster: nobody}}]
clusters:
  - name: nobody
    cluster:
      server: ` + layout.DenyWebhookURL + `
      certificate-authority-data: `

func kubeconfig(ca []byte) []byte {
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca})
	return fmt.Appendf(nil, "%s%s\n", kubeconfigHead, base64.StdEncoding.EncodeToString(text))
}

// keepKubeconfig writes the webhook's kubeconfig, with a new CA unless the file is intact.
func keepKubeconfig(root layout.Root) (changed bool, err error) {
	path := root.Path(layout.DenyKubeconfig)
	text, _ := plainfile.Read(path)
	if !isIntact(text) {
		ca, err := keylessCA()
		if err != nil {
			return false, err
		}
		text = kubeconfig(ca)
	}
	return atomicfile.Ensure(path, text, 0o644, 0o755)
}

func isIntact(text []byte) bool {
	data, _ := base64.StdEncoding.DecodeString(string(bytes.TrimPrefix(text, []byte(kubeconfigHead))))
	cas, _ := certset.Parse(data)
	return len(cas) == 1 && cas[0].Subject.CommonName == layout.DenyAuthorizer && cas[0].CheckSignatureFrom(cas[0]) == nil && bytes.Equal(text, kubeconfig(cas[0].Raw))
}

// keylessCA returns a CA that has signed nothing but itself, and never will. It has expired, too.
func keylessCA() ([]byte, error) {
	key, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	ca := &x509.Certificate{
		Subject: pkix.Name{CommonName: layout.DenyAuthorizer}, NotBefore: time.Unix(0, 0), NotAfter: time.Unix(1, 0),
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true,
	}
	return x509.CreateCertificate(rand.Reader, ca, ca, key.Public(), key)
}
