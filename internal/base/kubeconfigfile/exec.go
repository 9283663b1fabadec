package kubeconfigfile

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"time"
)

const execAPIVersion = "client.authentication.k8s.io/v1"

// How long a client may keep an answer. The timestamp has whole seconds, and
// must never lie in the past.
const (
	shortestCache = 2 * time.Second
	longestCache  = time.Minute
)

type execCredential struct {
	APIVersion string     `json:"apiVersion"`
	Kind       string     `json:"kind"`
	Status     execStatus `json:"status"`
}

type execStatus struct {
	Expiration  time.Time `json:"expirationTimestamp"`
	Certificate string    `json:"clientCertificateData"`
	Key         string    `json:"clientKeyData"`
}

// ExecCredential returns an exec plugin's answer for the content of a credential file. The answer
// expires well before the certificate, so the client asks again in time. While the certificate
// stays the same, the client keeps its connections.
//
// An expired certificate is handed out too: this machine's clock may be the
// one that is wrong.
func ExecCredential(credential []byte, now time.Time) ([]byte, error) {
	pair, err := tls.X509KeyPair(credential, credential)
	if err != nil {
		return nil, err
	}
	key, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	if err != nil {
		return nil, err
	}
	keep := min(max(pair.Leaf.NotAfter.Sub(now)/4, shortestCache), longestCache)
	status := execStatus{
		Expiration: now.Add(keep).UTC().Truncate(time.Second),
		Key:        string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})),
	}
	for _, der := range pair.Certificate {
		status.Certificate += string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	}
	return json.Marshal(execCredential{execAPIVersion, "ExecCredential", status})
}
