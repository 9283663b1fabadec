package fuzz

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/kubeadmcert"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/activity"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
	"github.com/spirelet/spirelet/pkg/attest"
	"github.com/spirelet/spirelet/pkg/workload"
)

// FuzzStored gives the input to the readers of what our programs write for each
// other: the server's replies, the state files, and files of certificates. The
// server's environment file is here too.
func FuzzStored(f *testing.F) {
	ca := svidtest.NewCA(f)
	grant := encode(f, attest.Grant{Node: "n1", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.1")}, ProviderID: "gce://p/z/n1",
		Roles: []attest.Role{{Name: "kubelet-client", LifetimeSeconds: 60}}, APIServer: "https://cp:6443", ClusterCA: ca.PEM()})
	f.Add([]byte(`{"version":1,"grant":` + string(grant) + `}`))
	f.Add([]byte(`{"refusal":{"code":"revoked","message":"m","hint":"h"}}`))
	f.Add([]byte(`{"version":1,"machines":[{"kind":"tpm","id":"ab","node":"n1","boot":{"bank":"sha256","pcrs":{"7":"00"}},"refusal":{"code":"c"}}]}`))
	f.Add(ca.Node("n1", identity.KubeletClient, time.Hour).PEM())
	f.Add([]byte("# keys\nAWS_REGION = 'eu-west-1'\n;\nB=\"$A\"\r\n"))

	root := layout.Root(f.TempDir())
	path := root.Path("input")
	for _, file := range []string{layout.StateFile, layout.ActivityFile, layout.ServerEnvironmentFile} {
		must(f, os.MkdirAll(filepath.Dir(root.Path(file)), 0o700))
		must(f, os.Symlink(path, root.Path(file)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		must(t, os.WriteFile(path, data, 0o600))
		checkReplies(t, data)
		checkPEM(t, path, data)
		checkEnvironment(t, root, data)
		if s, err := state.Load(root); err == nil {
			must(t, identity.CheckName(s.Node))
			_ = s.AvailabilityTarget()
		}
		records, _ := activity.Read(root)
		for machine, record := range records {
			if record.Candidate().Machine != machine {
				t.Fatalf("the record of %s is filed under %s", record.Machine(), machine)
			}
		}
		activity.NewLog(root, records)
	})
}

// server is an attest.Stream that gives these replies.
type server [][]byte

func (*server) Send([]byte) error { return nil }

func (s *server) Recv() (reply []byte, err error) {
	if len(*s) == 0 {
		return nil, io.EOF
	}
	reply, *s = (*s)[0], (*s)[1:]
	return reply, nil
}

type emptyProver struct{}

func (emptyProver) Kind() string                                      { return "empty" }
func (emptyProver) Identify(context.Context) (json.RawMessage, error) { return nil, nil }
func (emptyProver) Prove(context.Context, json.RawMessage, attest.Binding) (json.RawMessage, error) {
	return nil, nil
}

func checkReplies(t *testing.T, data []byte) {
	if _, err := attest.Run(t.Context(), &server{data}, emptyProver{}, attest.Request{}); err == nil {
		t.Fatal("got a grant before any proof")
	}
	challenge := encode(t, wire.Reply{Challenge: &wire.Challenge{Nonce: make([]byte, wire.NonceSize)}})
	grant, err := attest.Run(t.Context(), &server{challenge, data}, emptyProver{}, attest.Request{})
	if err == nil && (!word.MatchString(grant.Node) || strings.ContainsAny(grant.ProviderID+grant.APIServer, "\n\x00\x1b") || strings.ContainsAny(grant.ProviderID, " $%\"'\\")) {
		t.Fatalf("accepted %+v for the node's units and kubeconfigs", grant)
	}
}

func checkPEM(t *testing.T, path string, data []byte) {
	if certificates, err := certset.ReadSmall(path); err == nil && bytes.Contains(certificates.PEM(), []byte("PRIVATE KEY")) {
		t.Fatal("a key would be sent to nodes")
	}
	credential, err := workload.Parse(data)
	if err != nil {
		_, _ = kubeconfigfile.ExecCredential(data, time.Now())
		_, _ = kubeadmcert.NodeName(data)
		return
	}
	again, err := workload.Parse(credential.PEM())
	if err != nil || !slices.Equal(again.PEM(), credential.PEM()) {
		t.Fatalf("%s cannot be read back: %v", credential, err)
	}
	if _, err := kubeconfigfile.ExecCredential(credential.PEM(), time.Now()); err != nil {
		t.Fatalf("%s would be installed, and no client could use it: %v", credential, err)
	}
}

// checkEnvironment wants nothing expanded, and no secret in an error.
func checkEnvironment(t *testing.T, root layout.Root, data []byte) {
	before := os.Environ()
	os.Clearenv()
	err := host.LoadEnvironment(root)
	loaded := os.Environ()
	os.Clearenv()
	for _, variable := range before {
		name, value, _ := strings.Cut(variable, "=")
		must(t, os.Setenv(name, value))
	}
	if err != nil && !strings.HasSuffix(err.Error(), "the line is not NAME=VALUE") {
		t.Fatalf("got %v", err)
	}
	for _, variable := range loaded {
		if name, value, _ := strings.Cut(variable, "="); !bytes.Contains(data, []byte(name)) || !bytes.Contains(data, []byte(value)) {
			t.Fatalf("%q is not in the file", variable)
		}
	}
}
