package azure

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/protocol/wire"
)

func (b *bench) attestNaming(issuer string) error {
	d := b.document(b.id)
	signWith(&d, b.cloud.Signer(func(c *x509.Certificate) { c.IssuingCertificateURL = []string{issuer} }))
	_, err := b.send(b.path(b.id), d.Sign())
	return err
}

func TestIssuersAreFetchedOnceAndOutlastAnOutage(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		var group sync.WaitGroup
		for range 5 {
			group.Go(func() {
				if _, err := b.attest(b.id); err != nil {
					t.Error(err)
				}
			})
		}
		group.Wait()
		b.spoilAt, b.spoil = issuerURL, answer(http.StatusServiceUnavailable, "")
		time.Sleep(30 * 24 * time.Hour)
		b.mustAttest(b.id)
		if n := b.count(issuerURL); n != 2 {
			t.Errorf("%d fetches for two issuers", n)
		}
	})
}

func TestAChangedIntermediateIsFetched(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.mustAttest(b.id)
		old := b.document(b.id).Sign()
		b.cloud.RotateIntermediate(true)
		b.mustAttest(b.id)

		time.Sleep(refetchAfter)
		b.cloud.RotateIntermediate(false)
		b.mustAttest(b.id)
		if _, err := b.send(b.path(b.id), old); err != nil {
			t.Errorf("a VM that still has the old signer: %v", err)
		}
		if n := b.count(issuerURL); n != 4 {
			t.Errorf("%d fetches for four issuers", n)
		}
	})
}

func TestAnIssuerIsCappedInSize(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.spoilAt, b.spoil = issuerURL, answer(http.StatusOK, strings.Repeat("x", 16<<10+1))
		_, err := b.attest(b.id)
		wantFault(t, err, "larger than")
	})
}

func TestAFailedFetchIsRememberedBriefly(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		b.spoilAt, b.spoil = issuerURL, answer(http.StatusServiceUnavailable, "")
		for range 3 {
			_, err := b.attest(b.id)
			wantFault(t, err, "status 503")
		}
		if n := b.count(issuerURL); n != 1 {
			t.Errorf("%d fetches", n)
		}
		b.spoil = nil
		time.Sleep(fetchInterval)
		b.mustAttest(b.id)
	})
}

func TestFetchesAreBoundedInRate(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		for i := range 60 {
			wantFault(t, b.attestNaming(fmt.Sprintf("http://www.microsoft.com/pkiops/certs/%d.crt", i)), "fetching the issuer")
			time.Sleep(time.Second)
		}
		if n, limit := b.count(issuerURL), fetchBurst+int(time.Minute/fetchInterval); n > limit {
			t.Errorf("%d fetches in a minute, and the limit is %d", n, limit)
		}
	})
}

func TestAChainThatLoopsEnds(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		public, key, err := ed25519.GenerateKey(nil)
		if err != nil {
			t.Fatal(err)
		}
		template := &x509.Certificate{
			IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(time.Hour),
			IssuingCertificateURL: []string{"http://www.microsoft.com/pkiops/certs/loop.crt"},
		}
		der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
		if err != nil {
			t.Fatal(err)
		}
		loop, err := x509.ParseCertificate(der)
		if err != nil {
			t.Fatal(err)
		}
		b.spoilAt, b.spoil = issuerURL, answer(http.StatusOK, string(der))
		wantRefusal(t, b.provider.(*provider).issuers.verify(t.Context(), loop), wire.CodeBadProof, "not trusted")
	})
}

func TestIssuersComeFromAllowedFoldersOnly(t *testing.T) {
	simulate(t, func(t *testing.T, b *bench) {
		for _, issuer := range []string{
			"http://example.com/pkiops/certs/a.crt",
			"http://www.microsoft.com.example.com/pkiops/certs/a.crt",
			"http://www.microsoft.com@example.com/pkiops/certs/a.crt",
			"http://www.microsoft.com:8080/pkiops/certs/a.crt",
			"http://www.microsoft.com/a.crt",
			"http://www.microsoft.com/pkiops/certs/../a.crt",
			"http://www.microsoft.com/pkiops/certs/..%2Fa.crt",
			"http://www.microsoft.com/pkiops/certs/..",
			"http://cacerts.digicert.cn/a.crt",
		} {
			wantRefusal(t, b.attestNaming(issuer), wire.CodeBadProof, "not trusted")
		}
		if len(b.requests) > 0 {
			t.Errorf("requests were made: %v", b.requests)
		}
	})
}
