package azure

import (
	"bytes"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/smallstep/pkcs7"

	fake "github.com/spirelet/spirelet/internal/lab/cloudfake/azure"
	"github.com/spirelet/spirelet/internal/protocol/azurewire"
	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/cloud"
	"github.com/spirelet/spirelet/pkg/attest"
)

func signWith(d *fake.Document, signer *x509.Certificate) {
	d.Signers, d.Bag = []*x509.Certificate{signer}, []*x509.Certificate{signer}
}

func named(name string) func(*bench, *fake.Document) {
	return func(b *bench, d *fake.Document) {
		signWith(d, b.cloud.Signer(func(c *x509.Certificate) { c.DNSNames = []string{name} }))
	}
}

func TestADocumentIsRefused(t *testing.T) {
	for name, test := range map[string]struct {
		edit func(*bench, *fake.Document)
		want string
	}{
		"for another binding":       {func(_ *bench, d *fake.Document) { d.Nonce = azurewire.Nonce(attest.Binding{9}) }, "another request"},
		"with a part of the nonce":  {func(_ *bench, d *fake.Document) { d.Nonce = d.Nonce[:10] }, "another request"},
		"once expired":              {func(*bench, *fake.Document) { time.Sleep(skew + time.Second) }, "expired"},
		"with no expiry":            {func(_ *bench, d *fake.Document) { d.ExpiresOn = "" }, "malformed expiry"},
		"with a vmId of other form": {func(_ *bench, d *fake.Document) { d.VMID = "../x" }, "not a UUID"},
		"from another subscription": {func(_ *bench, d *fake.Document) { d.Subscription = otherUUID }, "from subscription"},
		"with no subscription":      {func(_ *bench, d *fake.Document) { d.Subscription = "" }, "from subscription"},
		"over the size limit": {func(_ *bench, d *fake.Document) {
			d.CreatedOn = string(bytes.Repeat([]byte("x"), azurewire.MaxDocument))
		}, "the limit is"},
		"with no signer":             {func(_ *bench, d *fake.Document) { d.Signers = nil }, "exactly one signer"},
		"with two signers":           {func(_ *bench, d *fake.Document) { d.Signers = append(d.Signers, d.Signers[0]) }, "exactly one signer"},
		"without its certificate":    {func(_ *bench, d *fake.Document) { d.Bag = nil }, "exactly one signer"},
		"from another site":          {named("example.com"), "not signed by"},
		"from a name that ends so":   {named("notmetadata.azure.com"), "not signed by"},
		"from a name that begins so": {named("metadata.azure.com.example.com"), "not signed by"},
		"from another partition":     {named("metadata.azure.us"), "not signed by"},
		"from another site, behind Azure's certificate": {func(b *bench, d *fake.Document) {
			genuine := d.Bag
			named("example.com")(b, d)
			d.Bag = append(genuine, d.Bag...)
		}, "not signed by"},
		"from another CA, behind Azure's certificate": {func(_ *bench, d *fake.Document) {
			d.Signers[0] = fake.New().Signer(func(*x509.Certificate) {})
			d.Bag = append(d.Bag, d.Signers[0])
		}, "not trusted"},
		"from an expired signer": {func(b *bench, d *fake.Document) {
			signWith(d, b.cloud.Signer(func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) }))
		}, "not trusted"},
		"from a signer for another purpose": {func(b *bench, d *fake.Document) {
			signWith(d, b.cloud.Signer(func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageEmailProtection} }))
		}, "not trusted"},
		"under a root that is not trusted": {func(b *bench, _ *fake.Document) {
			b.config.SignerCAFile = ""
			b.restart()
		}, "not trusted"},
	} {
		run(t, name, func(t *testing.T, b *bench) {
			b.mustAttest(b.id) // what the provider remembers must not help
			d := b.document(b.id)
			test.edit(b, &d)
			_, err := b.send(b.path(b.id), d.Sign())
			wantRefusal(t, err, wire.CodeBadProof, test.want)
		})
	}
}

func TestTheSignerNeedNotComeFirstInTheBag(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		d := b.document(b.id)
		d.Bag = append([]*x509.Certificate{b.cloud.Signer(func(c *x509.Certificate) { c.DNSNames = nil })}, d.Bag...)
		if id, err := b.send(b.path(b.id), d.Sign()); err != nil || id != b.id {
			t.Errorf("got %q, %v", id, err)
		}
	})
}

func TestAChangedOrMalformedProofIsRefusedBeforeAnyRequest(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		d := b.document(b.id)
		der := d.Sign()
		_, err := b.send(b.path(b.id), bytes.Replace(der, []byte(d.VMID), []byte(otherUUID), 1))
		wantRefusal(t, err, wire.CodeBadProof, "wrong signature")
		for length := range der {
			_, err := b.send(b.path(b.id), der[:length])
			wantRefusal(t, err, wire.CodeBadProof, "is not")
		}
		// A sequence whose child reaches out of it.
		_, err = b.send(b.path(b.id), []byte{0x30, 0x06, 0x30, 0x02, 0x30, 0x02, 0x05, 0x00})
		wantRefusal(t, err, wire.CodeBadProof, "is not DER")
		var nested []byte
		for range maxNesting {
			nested = append([]byte{0x30, byte(len(nested))}, nested...)
		}
		_, err = b.send(b.path(b.id), nested)
		wantRefusal(t, err, wire.CodeBadProof, "nested more than")

		_, err = b.provider.Verify(t.Context(), json.RawMessage(`[]`), nil, binding)
		wantRefusal(t, err, wire.CodeBadEvidence, "malformed")
		_, err = b.provider.Verify(t.Context(), json.RawMessage(`{"resourceID":"`+b.path(b.id)+`"}`), json.RawMessage(`{"document":1}`), binding)
		wantRefusal(t, err, wire.CodeBadProof, "malformed")
		if len(b.requests) > 0 {
			t.Errorf("requests were made: %v", b.requests)
		}
	})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestTheRecordedDocumentVerifiesAndNoSignedByteCanChange(t *testing.T) {
	corpus := os.Getenv("SPIRELET_CORPUS")
	if corpus == "" {
		t.Skip("SPIRELET_CORPUS names no folder of recorded evidence")
	}
	read := func(name string) []byte {
		data, err := os.ReadFile(filepath.Join(corpus, "azure", name))
		if err != nil {
			t.Fatal(err)
		}
		return data
	}
	var recorded []struct{ Document []byte }
	if err := json.Unmarshal(read("attested-document.json"), &recorded); err != nil {
		t.Fatal(err)
	}
	der := recorded[0].Document
	intermediate, _ := pem.Decode(read("microsoft_tls_g2_rsa_ca_ocsp_02.pem"))
	t.Setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")

	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Date(2026, time.July, 28, 19, 0, 0, 0, time.UTC)))
		p, err := New(cloud.Config{
			Settings: cloud.Settings{SignerCAFile: filepath.Join(corpus, "azure", "microsoft_tls_rsa_root_g2.pem")},
			Client: &http.Client{Transport: roundTripper(func(r *http.Request) (*http.Response, error) {
				response := &http.Response{StatusCode: http.StatusNotFound, Body: http.NoBody}
				if r.URL.String() == "https://www.microsoft.com/pkiops/certs/Microsoft%20TLS%20G2%20RSA%20CA%20OCSP%2002.crt" {
					answer(http.StatusOK, string(intermediate.Bytes))(response)
				}
				return response, nil
			})},
		})
		if err != nil {
			t.Fatal(err)
		}
		authenticate := func(der []byte) (document, error) {
			return p.(*provider).authenticate(t.Context(), der, "20260728-192400", "8a205152-b25a-417f-a676-80465535a6c9")
		}
		genuine, err := authenticate(der)
		if err != nil || genuine.VMID != "b1310a36-d400-46f6-82cb-6217df846586" {
			t.Fatalf("got %q, %v", genuine.VMID, err)
		}
		envelope, err := pkcs7.Parse(der)
		if err != nil {
			t.Fatal(err)
		}
		for _, signed := range [][]byte{envelope.Content, genuine.signer.RawTBSCertificate, genuine.signer.Signature, envelope.Signers[0].EncryptedDigest} {
			start := bytes.Index(der, signed)
			for i := range signed {
				changed := bytes.Clone(der)
				changed[start+i] ^= 1
				if _, err := authenticate(changed); err == nil {
					t.Errorf("it verifies with byte %d changed", start+i)
				}
			}
		}
	})
}
