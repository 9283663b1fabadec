package kubeconfigfile_test

import (
	"crypto/tls"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	clientauth "k8s.io/client-go/pkg/apis/clientauthentication/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestClientGoReadsBothModesWhateverThePathHolds(t *testing.T) {
	file := filepath.Join(t.TempDir(), "a: b\n#'\".pem")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	c := kubeconfigfile.Config{Server: "https://[fd00::1]:6443", CAFile: file, CredentialFile: file}
	got, err := clientcmd.RESTConfigFromKubeConfig(c.Marshal())
	if err != nil || got.Host != c.Server || got.CAFile != file || got.CertFile != file || got.KeyFile != file || got.ExecProvider != nil {
		t.Errorf("file mode: %+v, %v", got, err)
	}

	c.Command = "/opt/my tools/spirelet"
	got, err = clientcmd.RESTConfigFromKubeConfig(c.Marshal())
	if err != nil || got.CertFile != "" || got.ExecProvider.Command != c.Command || !slices.Equal(got.ExecProvider.Args, []string{"credential", file}) {
		t.Errorf("exec mode: %+v, %v", got, err)
	}
}

func TestTheAnswerExpiresLongBeforeTheCertificateAndNeverInThePast(t *testing.T) {
	credential := svidtest.NewCA(t).Node("node1", identity.KubeletClient, 96*time.Hour)
	for left, want := range map[time.Duration]time.Duration{
		72 * time.Hour:   time.Minute,
		40 * time.Second: 10 * time.Second,
		time.Second:      2 * time.Second,
		-time.Hour:       2 * time.Second,
	} {
		now := credential.Leaf().NotAfter.Add(-left)
		data, err := kubeconfigfile.ExecCredential(credential.PEM(), now)
		if err != nil {
			t.Fatal(err)
		}
		var answer clientauth.ExecCredential
		if err := json.Unmarshal(data, &answer); err != nil {
			t.Fatal(err)
		}
		if got := answer.Status.ExpirationTimestamp.Sub(now); got != want {
			t.Errorf("with %s left the answer lasts %s, want %s", left, got, want)
		}
		pair, err := tls.X509KeyPair([]byte(answer.Status.ClientCertificateData), []byte(answer.Status.ClientKeyData))
		if err != nil || len(pair.Certificate) != 2 || strings.Contains(answer.Status.ClientCertificateData, "KEY") {
			t.Errorf("a chain of %d, %v", len(pair.Certificate), err)
		}
	}
}

func TestAMismatchedPairIsNotHandedOut(t *testing.T) {
	ca := svidtest.NewCA(t)
	const keyStart = "-----BEGIN PRIVATE"
	chain, _, _ := strings.Cut(string(ca.Node("node1", identity.KubeletClient, time.Hour).PEM()), keyStart)
	_, key, _ := strings.Cut(string(ca.Node("node1", identity.KubeletClient, time.Hour).PEM()), keyStart)
	if _, err := kubeconfigfile.ExecCredential([]byte(chain+keyStart+key), time.Now()); err == nil {
		t.Error("no error")
	}
}
