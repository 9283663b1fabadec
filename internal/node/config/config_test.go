package config

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/identity"
)

const joined = "trustDomain: prod.example\nserver: spire.example:8081\n"

var membership = Membership{TrustDomain: spiffeid.RequireTrustDomainFromString("prod.example"), Server: "spire.example:8081"}

func write(t *testing.T, text string) string {
	t.Helper()
	t.Setenv(TPMEnv, "")
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

func wantFile(t *testing.T, path, want string) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Errorf("got %v and\n%s\nwant\n%s", err, got, want)
	}
}

func TestTheExampleShowsTheDefaults(t *testing.T) {
	t.Setenv(TPMEnv, "")
	want := Default()
	want.TrustDomain, want.Server = membership.TrustDomain, membership.Server
	if got, err := Load("../../../deploy/examples/config.yaml"); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestEverySettingIsRead(t *testing.T) {
	got, err := Load(write(t, `
trustDomain: spiffe://prod.example
server: "[fd00::1]:8081"
tpm: {device: /run/swtpm.sock, endorsementPasswordFile: /etc/password}
credentialMode: file
kubelet: {restart: no}
apiServer: {restart: no}
restartSpread: 90s
evidence: aws
metadata: {endpoint: "http://[::1]:80/"}
listen: off
log: {level: DEBUG, format: json}
`))
	want := Config{
		TrustDomain: membership.TrustDomain, Server: "[fd00::1]:8081", Evidence: "aws", Metadata: Metadata{"http://[::1]:80"},
		TPM: TPM{Device: "/run/swtpm.sock", EndorsementPasswordFile: "/etc/password"}, CredentialMode: ModeFile, Log: Log{slog.LevelDebug, LogJSON},
		RestartSpread: 90 * time.Second,
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestMistakesNameTheFileTheLineAndTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                                  ": the file is empty",
		"trustDomain: a\n":                  `:1: "server" is missing`,
		"trust_domain: a\n":                 `:1: unknown key "trust_domain": did you mean "trustDomain"?`,
		"trustDomain: Prod\n":               `:1: trustDomain: "Prod" is not a trust domain`,
		"trustDomain: spiffe://a/b\n":       `:1: trustDomain: "spiffe://a/b" is not a trust domain`,
		"server: spire.example\n":           `:1: server: "spire.example" is not a host and port`,
		"server: https://spire.example:1\n": `:1: server: "https://spire.example:1" is not a host and port`,
		"server: " + strings.Repeat("a", 254) + ":1\n": `:1: server: "` + strings.Repeat("a", 254) + `:1" is not a host and port`,
		"server: a:65536\n":                            `:1: server: "a:65536" is not a host and port`,
		"server: ':8081'\n":                            `:1: server: ":8081" is not a host and port`,
		"server: 'a\"b:1'\n":                           `:1: server: "a\"b:1" is not a host and port`,
		joined + "evidence: ibm\n":                     `:3: evidence: "ibm" is not one of: auto, tpm, aws, gcp, azure`,
		joined + "metadata: {endpoint: a/b}\n":         `:3: endpoint: "a/b" is not a URL`,
		joined + "tpm:\n  device: tpm0\n":              `:4: device: "tpm0" is not an absolute path`,
		joined + "kubelet:\n  restart: nah\n":          `:4: restart: "nah" is neither true nor false`,
		joined + "listen: 9810\n":                      `:3: listen: "9810" is neither off nor an address and port`,
		joined + "log:\n  level: loud\n":               `:4: level: "loud" is not one of: debug, info, warn, error`,
		joined + "version: 2\n":                        `:3: version: this release reads version 1`,
	} {
		path := write(t, text)
		if _, err := Load(path); err == nil || !strings.HasPrefix(err.Error(), path+want) {
			t.Errorf("%q:\n got %v\nwant %s", text, err, want)
		}
	}
}

func TestTheEnvironmentOverridesTheTPMDevice(t *testing.T) {
	path := write(t, joined+"tpm: {device: /dev/tpm0}\n")
	t.Setenv(TPMEnv, "/run/swtpm.sock")
	for _, load := range []func(string) (Config, error){Load, LoadPartial} {
		if c, err := load(path); err != nil || c.TPM.Device != "/run/swtpm.sock" {
			t.Errorf("got %q, %v", c.TPM.Device, err)
		}
	}
}

func TestANodeThatHasNotJoinedNeedsNoFile(t *testing.T) {
	path := write(t, "") + ".absent"
	if c, err := LoadPartial(path); err != nil || !reflect.DeepEqual(c, Default()) {
		t.Errorf("got %+v, %v", c, err)
	}
	if err := Forget(path); err != nil {
		t.Error(err)
	}
	if _, err := Load(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("Load: got %v", err)
	}
}

func TestSaveCreatesTheFileAndItsFolder(t *testing.T) {
	path := filepath.Join(t.TempDir(), "etc", "config.yaml")
	m := membership
	m.TPMDevice = "/run/swtpm.sock"
	if err := Save(path, m); err != nil {
		t.Fatal(err)
	}
	wantFile(t, path, "version: 1\n"+joined+"tpm:\n  device: /run/swtpm.sock\n")
}

func TestSaveStoresTheKindOfEvidenceAndTheEndpointFromTheEnvironment(t *testing.T) {
	path := write(t, "version: 1\n"+joined+"evidence: auto\n")
	t.Setenv(MetadataEnv, "http://127.0.0.1:1")
	c, err := Load(path)
	if err != nil {
		t.Fatal(err)
	}
	m := membership
	m.Evidence, m.MetadataEndpoint = "gcp", c.Metadata.Endpoint
	if err := Save(path, m); err != nil {
		t.Fatal(err)
	}
	wantFile(t, path, "version: 1\n"+joined+"evidence: gcp\nmetadata:\n  endpoint: http://127.0.0.1:1\n")
}

func TestSaveAndForgetKeepWhatTheOperatorWrote(t *testing.T) {
	for theirs, want := range map[string]string{
		"# Ours.\nversion: 1\n\nlisten: off # no port\n": "# Ours.\nversion: 1\n\nlisten: off # no port\n",
		"# Only a comment.\n":                            "# Only a comment.\n\nversion: 1\n",
	} {
		path := write(t, theirs)
		if err := Save(path, membership); err != nil {
			t.Fatal(err)
		}
		wantFile(t, path, want+joined)
		if err := Forget(path); err != nil {
			t.Fatal(err)
		}
		wantFile(t, path, want)
	}
}

func TestSaveWritesNothingThatCannotBeReadBack(t *testing.T) {
	for text, m := range map[string]Membership{
		"lisen: off\n":  membership,
		"listen: off\n": {TrustDomain: membership.TrustDomain, Server: "a:1\nlisten: :80"},
	} {
		path := write(t, text)
		if err := Save(path, m); err == nil {
			t.Errorf("%q: saved", text)
		}
		wantFile(t, path, text)
	}
}

func TestThePinsAreStoredAndForgotten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	m := membership
	m.CAHashes = []identity.Digest{{1}, {2}}
	if err := Save(path, m); err != nil {
		t.Fatal(err)
	}
	if got, err := Load(path); err != nil || !reflect.DeepEqual(got.CAHashes, m.CAHashes) {
		t.Errorf("got %v, %v", got.CAHashes, err)
	}
	if err := Forget(path); err != nil {
		t.Fatal(err)
	}
	if got, err := LoadPartial(path); err != nil || len(got.CAHashes) > 0 {
		t.Errorf("got %v, %v", got.CAHashes, err)
	}
}
