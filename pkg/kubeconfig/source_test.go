package kubeconfig_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/pkg/kubeconfig"
)

// outcome names whom a source stands for, or its error.
func outcome(t *testing.T, source kubeconfig.Source) string {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	credential, err := source(ctx)
	switch {
	case err != nil && strings.Contains(err.Error(), "hunter2"):
		return "a leak"
	case err != nil:
		return err.Error()
	case credential.Certificate != nil:
		return "certificate of " + credential.Certificate.Leaf.Subject.CommonName
	}
	return "token <" + credential.Token + ">"
}

func TestFilesGiveTheirCredentialOrSayWhatIsWrong(t *testing.T) {
	ca, dir := kubetest.NewCA(t), t.TempDir()
	file := func(name string, data []byte) string {
		must(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		return filepath.Join(dir, name)
	}
	both, pipe := ca.Issue(time.Hour, "me"), filepath.Join(dir, "pipe")
	split := bytes.Index(both, []byte("-----BEGIN EC"))
	must(t, syscall.Mkfifo(pipe, 0o600))
	for _, c := range []struct {
		source kubeconfig.Source
		want   string
	}{
		{kubeconfig.FromCertificateFiles(file("both", both), file("both", both)), "certificate of me"},
		{kubeconfig.FromCertificateFiles(file("crt", both[:split]), file("key", both[split:])), "certificate of me"},
		{kubeconfig.FromCertificateFiles(file("crt", both[:split]), file("other", ca.Issue(time.Hour, "other"))), "crt: tls: private key does not match"},
		{kubeconfig.FromTokenFile(file("token", []byte("t\n"))), "token <t>"},
		{kubeconfig.FromTokenFile(file("empty", nil)), "empty is empty"},
		{kubeconfig.FromTokenFile(file("huge", make([]byte, 2<<20))), "at most 1 MiB"},
		{kubeconfig.FromTokenFile(pipe), "not a regular file"},
	} {
		if got := outcome(t, c.source); !strings.Contains(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestASecretGivesOnlyWhatItEmbeds(t *testing.T) {
	a := newAPI(t)
	own := a.ca.Issue(time.Hour, "me")
	withUser := func(user string) []byte {
		return fmt.Appendf(nil, "current-context: c\ncontexts: [{name: c, context: {user: u}}]\nusers: [{name: x, user: {token: x}}, {name: u, user: {%s}}]", user)
	}
	for _, c := range []struct {
		name string
		data map[string][]byte
		want string
	}{
		{"s", map[string][]byte{"tls.crt": own, "tls.key": own}, "certificate of me"},
		{"s", map[string][]byte{"token": []byte("t")}, "token <t>"},
		{"s", map[string][]byte{"kubeconfig": withUser(fmt.Sprintf("client-certificate-data: %[1]s, client-key-data: %[1]s", base64.StdEncoding.EncodeToString(own)))}, "certificate of me"},
		{"s", map[string][]byte{"value": withUser("token: t")}, "token <t>"},
		{"s", map[string][]byte{"kubeconfig": withUser("tokenFile: /dev/null, exec: {command: /bin/true}")}, "embeds neither"},
		{"s", map[string][]byte{"kubeconfig": []byte("kind: hunter2")}, "malformed"},
		{"s", map[string][]byte{"tls.crt": own, "tls.key": []byte("hunter2")}, `"n/s": tls: failed to find any PEM data in key`},
		{"s", map[string][]byte{"password": []byte("hunter2")}, "none of the keys"},
		{"../configmaps/c", map[string][]byte{"token": []byte("t")}, "RFC 1123"},
	} {
		a.handle = func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(map[string]map[string][]byte{"data": c.data})
		}
		if got := outcome(t, kubeconfig.FromSecret(a.base(), "n", c.name)); !strings.Contains(got, c.want) {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestAWorkloadAPIThatIsAwayIsNamed(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	address := "unix://" + filepath.Join(t.TempDir(), "absent")
	if _, err := kubeconfig.FromWorkloadAPI(address, spiffeid.RequireFromString("spiffe://test.example/w"))(ctx); err == nil || !strings.Contains(err.Error(), address) {
		t.Error(err)
	}
}

func TestAPrintedCredentialShowsNoSecret(t *testing.T) {
	var out bytes.Buffer
	credential := token("hunter2")
	fmt.Fprintf(&out, "%v %+v %#v", credential, &credential, credential)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "credential", credential)
	if strings.Contains(out.String(), "hunter2") {
		t.Error(out.String())
	}
}
