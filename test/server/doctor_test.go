package server

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/server/health"
	"github.com/spirelet/spirelet/internal/server/host"
	"github.com/spirelet/spirelet/internal/testkit/pgtest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// doctor returns each check's result, and fails unless just these checks failed.
func doctor(t *testing.T, server *spiretest.Server, failing ...string) map[string]diagnosis.Result {
	t.Helper()
	output, err := server.Command("doctor", "--json").Output()
	var report diagnosis.Report
	must(t, json.Unmarshal(output, &report))
	results, failed := map[string]diagnosis.Result{}, []string(nil)
	for _, result := range report.Checks {
		if results[result.Code] = result; result.Verdict == diagnosis.Failed {
			failed = append(failed, result.Code)
		}
	}
	if !slices.Equal(failed, failing) || report.OK != (len(failing) == 0) || report.OK != (err == nil) {
		t.Fatalf("want %v to fail; doctor ended with %v:\n%s", failing, err, output)
	}
	return results
}

func awaitCheck(t *testing.T, server *spiretest.Server, code string, verdict diagnosis.Verdict) {
	t.Helper()
	awaitMetric(t, server, fmt.Sprintf("check{check=%q,verdict=%q} 1", code, verdict))
}

func TestDoctorNamesOneCauseAndItsRemediesWork(t *testing.T) {
	t.Parallel()
	server := spiretest.Init(t)
	contains(t, doctor(t, server, "spire")["spire"].Remedy, "systemctl restart "+layout.ServerUnit)
	server.Start()
	results := doctor(t, server)
	for code, want := range map[string]diagnosis.Verdict{"spire": diagnosis.OK, "datastore": diagnosis.OK, "signing-ca": diagnosis.OK, "root": diagnosis.OK, "policy": diagnosis.OK, "clock": diagnosis.Warning, "backup": diagnosis.Warning} {
		if results[code].Verdict != want {
			t.Errorf("got %+v", results[code])
		}
		awaitCheck(t, server, code, want)
	}
	contains(t, server.Must("doctor"), "ok       datastore", "hint: ")

	home := t.TempDir()
	must(t, os.WriteFile(home+"/passphrase", []byte("correct horse battery staple"), 0o600))
	mustPaste(t, server, strings.ReplaceAll(results["backup"].Remedy, "/root", home))
	if got := doctor(t, server)["backup"]; got.Verdict != diagnosis.OK || strings.Contains(metrics(t, server), "backup_timestamp_seconds 0\n") {
		t.Errorf("after a backup: %+v", got)
	}
	// This one is still being written when the root is added.
	slow, err := host.NewBackup(t.Context(), server.Root)
	must(t, err)
	server.Must("root", "add", "--yes")
	contains(t, doctor(t, server)["backup"].Message, "lacks the newest root")
	slow.Record(server.Root, t.Errorf)
	contains(t, doctor(t, server)["backup"].Message, "lacks the newest root")
	server.Must("backup", "-")
	contains(t, doctor(t, server)["backup"].Message, "was made at")

	good := readPolicy(t, server)
	writePolicy(t, server, good+"nodse: []\n")
	broken := doctor(t, server, "policy")["policy"]
	contains(t, broken.Message, "last good policy", "nodse")
	writePolicy(t, server, good)
	mustPaste(t, server, broken.Remedy)

	must(t, os.Remove(server.ClusterCAFile))
	contains(t, doctor(t, server, "policy")["policy"].Remedy, server.ClusterCAFile)
	if log := server.Log(); strings.Contains(log, "Ping") || strings.Contains(log, "/spirelet/probe") {
		t.Errorf("the checks fill SPIRE's log:\n%s", log)
	}
}

func TestDoctorNamesADatabaseThatTakesNoWrites(t *testing.T) {
	t.Parallel()
	db := pgtest.Start(t)
	server := spiretest.Start(t, db.InitFlags()...)
	m := enrolled(t, server, "n1", "10.0.0.1")
	m.granted()

	db.SQL("REVOKE INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public FROM spire") // reads still work, as on a standby
	awaitMetric(t, server, "datastore_up 0")
	contains(t, doctor(t, server, "datastore")["datastore"].Message, "permission denied")
	expectCountedError(t, m)

	server.Stop()
	db.Stop()
	doctor(t, server, "datastore")
}

// expectCountedError attests a node that has been granted once, and that SPIRE cannot store now.
func expectCountedError(t *testing.T, m *machine) {
	t.Helper()
	if _, err := m.attest(); err == nil || codeOf(err) != "" {
		t.Fatalf("got %v, want a fault that is no refusal", err)
	}
	awaitMetric(t, m.server, `attestations_total{code="",kind="tpm",purpose="agent",result="error"} 1`)
	awaitMetric(t, m.server, `attestations_total{code="",kind="tpm",purpose="agent",result="granted"} 1`)
	awaitLog(t, m.server, "result=error", "node=n1", "the datastore takes no writes")
}

func TestAFullDiskShowsInTheMetricsAndFailedAttestationsAreCounted(t *testing.T) {
	t.Parallel()
	const size = 8 << 20
	server := spiretest.Init(t)
	dir := server.Root.Path(layout.ServerStateDir)
	files := server.Root.Path("state")
	must(t, errors.Join(os.Rename(dir, files), os.Mkdir(dir, 0o700)))
	if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", size)); err != nil {
		t.Skip("needs the right to mount:", err)
	}
	t.Cleanup(func() { must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	must(t, os.CopyFS(dir, os.DirFS(files)))
	server.Start()
	m := enrolled(t, server, "n1", "10.0.0.1")
	m.granted()
	awaitCheck(t, server, "disk", diagnosis.Warning)

	if err := os.WriteFile(dir+"/filler", make([]byte, size), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("the disk did not fill: %v", err)
	}
	expectCountedError(t, m) // at once, and not only after the next checks
	contains(t, doctor(t, server, "disk")["datastore"].Message, "fix disk first")
	awaitMetric(t, server, "datastore_up 0")
	awaitCheck(t, server, "disk", diagnosis.Failed)

	must(t, os.Remove(dir+"/filler"))
	m.granted()
	awaitMetric(t, server, "datastore_up 1")
}

// dateCAAhead leaves a stopped server the CA journal that SPIRE writes while its clock is ahead.
func dateCAAhead(t *testing.T, server *spiretest.Server, db *pgtest.Server, ahead time.Duration) {
	// Field numbers of SPIRE's journal.proto.
	const x509CAs, issuedAt, certificate, upstreamChain, notAfter = 1, 2, 3, 4, 7
	root, err := tls.LoadX509KeyPair(server.Root.Path(layout.RootCertFile), server.Root.Path(layout.RootKeyFile))
	must(t, err)
	redate := func(der []byte) []byte {
		ca, err := x509.ParseCertificate(der)
		must(t, err)
		ca.NotBefore, ca.NotAfter = ca.NotBefore.Add(ahead), ca.NotAfter.Add(ahead)
		der, err = x509.CreateCertificate(rand.Reader, ca, root.Leaf, ca.PublicKey.(*ecdsa.PublicKey), root.PrivateKey)
		must(t, err)
		return der
	}
	var rewrite func(message []byte, isEntry bool) []byte
	rewrite = func(message []byte, isEntry bool) (out []byte) {
		for len(message) > 0 {
			number, kind, size := protowire.ConsumeField(message)
			_, _, tag := protowire.ConsumeTag(message)
			field, value := message[:size], message[tag:size]
			message = message[size:]
			bytes, _ := protowire.ConsumeBytes(value)
			seconds, _ := protowire.ConsumeVarint(value)
			switch {
			case !isEntry && number == x509CAs:
				out = protowire.AppendBytes(protowire.AppendTag(out, number, kind), rewrite(bytes, true))
			case isEntry && (number == certificate || number == upstreamChain):
				out = protowire.AppendBytes(protowire.AppendTag(out, number, kind), redate(bytes))
			case isEntry && (number == issuedAt || number == notAfter):
				out = protowire.AppendVarint(protowire.AppendTag(out, number, kind), seconds+uint64(ahead/time.Second))
			default:
				out = append(out, field...)
			}
		}
		return out
	}
	journal, err := hex.DecodeString(db.SQL("SELECT encode(data, 'hex') FROM ca_journals"))
	must(t, err)
	db.SQL(fmt.Sprintf("UPDATE ca_journals SET data = decode('%x', 'hex')", rewrite(journal, false)))
}

func TestASigningCAThatIsDatedAheadIsReportedAndReplaced(t *testing.T) {
	t.Parallel()
	for name, repair := range map[string]func(*testing.T, *spiretest.Server, string){
		"by the command": func(t *testing.T, server *spiretest.Server, remedy string) {
			if output, err := paste(server, remedy, "n"); err == nil {
				t.Errorf("it did not ask:\n%s", output)
			}
			doctor(t, server, "signing-ca")
			contains(t, mustPaste(t, server, remedy), "is replaced")
		},
		"by itself once the clock is synchronised": func(t *testing.T, server *spiretest.Server, _ string) {
			must(t, os.WriteFile(server.Root.Path(health.TestClockFile), nil, 0o600))
			awaitLog(t, server, "replaced a signing CA")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := pgtest.Start(t)
			server := spiretest.Start(t, db.InitFlags()...)
			m := enrolled(t, server, "n1", "10.0.0.1")
			m.granted()
			known := server.Discover()
			contains(t, server.Must("ca", "renew", "--yes"), "it stays")
			server.Stop()
			dateCAAhead(t, server, db, 60*24*time.Hour)
			systemd := watch(t, server)
			server.Start()
			if _, err := known.Check(t.Context(), m.prover, ""); err == nil {
				t.Fatal("a node can attest, so the test has not made the fault")
			}

			result := doctor(t, server, "signing-ca")["signing-ca"]
			contains(t, result.Message, "not valid until")
			nodes, err := server.Command("nodes").CombinedOutput()
			must(t, err)
			contains(t, string(nodes), "warning: no node can join or renew", "spirelet-server ca renew")
			awaitCheck(t, server, "signing-ca", diagnosis.Failed)
			systemd.expectFed(4) // a restart would not help yet
			if strings.Contains(server.Log(), "replaced a signing CA") {
				t.Fatal("it trusted a clock that is not synchronised")
			}

			repair(t, server, result.Remedy)
			systemd.awaitRestart("SPIRE's own certificate is not valid yet")
			contains(t, doctor(t, server, "signing-ca")["signing-ca"].Message, "SPIRE's own certificate")
			server.Kill()
			server.Start()
			m.granted().fetch(&x509.CertificateRequest{})
			awaitCheck(t, server, "signing-ca", diagnosis.OK)
			doctor(t, server)
			systemd.expectFed(2)
		})
	}
}
