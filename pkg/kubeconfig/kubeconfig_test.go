package kubeconfig_test

import (
	"crypto/tls"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	clientauth "k8s.io/client-go/pkg/apis/clientauthentication/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

func TestEveryFieldOfAConfigReachesClientGo(t *testing.T) {
	ca := filepath.Join(t.TempDir(), "ca.crt")
	if err := os.WriteFile(ca, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	c := kubeconfig.Config{Server: "https://cp:6443", CAFile: ca, CredentialFile: "/run/backup.pem", Command: "/usr/bin/spirelet"}
	got, err := clientcmd.RESTConfigFromKubeConfig(c.Marshal())
	if err != nil || got.Host != c.Server || got.CAFile != ca || got.ExecProvider.Command != c.Command || !slices.Contains(got.ExecProvider.Args, c.CredentialFile) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAnExecCredentialHoldsThePairAndExpiresBeforeIt(t *testing.T) {
	credential := svidtest.NewCA(t).Node("node1", identity.KubeletClient, time.Hour)
	data, err := kubeconfig.ExecCredential(credential.PEM(), time.Now())
	var answer clientauth.ExecCredential
	if err != nil || json.Unmarshal(data, &answer) != nil {
		t.Fatalf("no answer: %v", err)
	}
	pair, err := tls.X509KeyPair([]byte(answer.Status.ClientCertificateData), []byte(answer.Status.ClientKeyData))
	if err != nil || !pair.Leaf.Equal(credential.Leaf()) || !answer.Status.ExpirationTimestamp.Time.Before(pair.Leaf.NotAfter) {
		t.Errorf("the answer lasts until %s: %v", answer.Status.ExpirationTimestamp, err)
	}
}
