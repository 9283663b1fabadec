package server

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestManufacturerCAsAreRequiredOnTopOfEnrolment(t *testing.T) {
	t.Parallel()
	server := spiretest.Start(t)
	maker, rival := tpmtest.NewCA(t, "maker"), tpmtest.NewCA(t, "rival")
	plant, rsa2048 := maker.Sub("plant"), tpmwire.EKTypes()[0]
	const chainIndex = 0x01c00100
	certify := func(m *machine, ca *tpmtest.CA) []byte {
		certificate := append(ca.Certify(m.chip.EK(rsa2048.Template)), bytes.Repeat([]byte{0xff}, 700)...)
		m.chip.WriteNV(rsa2048.CertificateIndex, certificate)
		m.chip.WriteNV(chainIndex, ca.Certificate.Raw)
		return certificate
	}
	genuine, other, unenrolled := enrolled(t, server, "genuine", "10.0.0.1"), enrolled(t, server, "other", "10.0.0.2"), newMachine(t, server)
	genuines := certify(genuine, plant)
	certify(unenrolled, plant)

	cas, enrolment := filepath.Join(t.TempDir(), "cas"), readPolicy(t, server)
	require := func(more string) {
		writePolicy(t, server, fmt.Sprintf("%s\nekCertificates: {trustedCAs: %s, %s}\n", enrolment, cas, more))
	}
	trust := func(name string, data []byte) { must(t, os.WriteFile(filepath.Join(cas, name), data, 0o600)) }
	policyCheck := func() string {
		output, err := server.Command("policy", "check").CombinedOutput()
		if err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return string(output)
	}
	eventuallyGranted := func(m *machine) {
		spiretest.Eventually(t, "the server to read the CAs again", func() bool { _, err := m.attest(); return err == nil })
	}
	other.granted()
	genuine.granted()

	t.Log("CAs that cannot be read admit no one, and refuse no one")
	require("")
	server.MustFail(words("policy check"), "reading the manufacturer CAs", cas, "ekCertificates.trustedCAs")
	_, err := genuine.attest()
	if _, refused := errors.AsType[*attest.Refusal](err); err == nil || refused || !strings.Contains(err.Error(), "cannot read the manufacturer CAs") {
		t.Fatalf("got %v", err)
	}
	must(t, os.Mkdir(cas, 0o700))
	trust("maker.pem", maker.PEM())
	contains(t, policyCheck(), "manufacturer CAs: 1", "has not seen the EK certificates of 2 nodes")
	eventuallyGranted(genuine)

	t.Log("report-only shows whom the requirement would refuse")
	require("reportOnly: true")
	agent := other.granted()
	if warnings := agent.Warnings; len(warnings) != 1 || warnings[0].Code != wire.CodeEKCertificate || len(genuine.granted().Warnings) > 0 {
		t.Errorf("got the warnings %v, want one for the node without a certificate alone", warnings)
	}
	spiretest.Eventually(t, "policy check to name the node", func() bool {
		return strings.Contains(policyCheck(), "without reportOnly, other would be refused")
	})

	t.Log("a genuine TPM must be enrolled, and an enrolled one genuine")
	require("")
	server.MustFail(words("policy check"), "refuses 1 of the working nodes", "other: no trusted manufacturer")
	unenrolled.refused(wire.CodeNotEnrolled)
	refusal := other.refused(wire.CodeEKCertificate)
	contains(t, refusal.Message+refusal.Hint, "has no certificate", "tpm.ekCertificateFile", "list other in the policy's ekCertificates.except")
	other.chip.WriteNV(rsa2048.CertificateIndex, genuines)
	other.chip.WriteNV(chainIndex, plant.Certificate.Raw)
	contains(t, other.refused(wire.CodeEKCertificate).Message, "for another key")
	certify(other, rival)
	refusal = other.refused(wire.CodeEKCertificate)
	contains(t, refusal.Message+refusal.Hint, "CN=rival", "ekCertificates.trustedCAs")
	if agent.evicted() {
		t.Error("a refusal that the policy may have caused evicted the node")
	}

	t.Log("an exception or another CA admits the node")
	require("except: [other]")
	other.granted()
	require("except: [genuine]")
	other.refused(wire.CodeEKCertificate)
	trust("rival.crt", rival.Certificate.Raw)
	eventuallyGranted(other)

	t.Log("a damaged file leaves the last good CAs in force")
	trust("rival.crt", nil)
	spiretest.Eventually(t, "the damage to be logged", func() bool {
		other.granted()
		return strings.Contains(server.Log(), "the manufacturer CAs are broken")
	})

	stored, err := os.ReadFile(server.Root.Path(layout.ActivityFile))
	must(t, err)
	if n := bytes.Count(stored, []byte(`"endorsement"`)); n != 2 {
		t.Errorf("the server keeps the certificates of %d machines, want those of the 2 nodes", n)
	}
}
