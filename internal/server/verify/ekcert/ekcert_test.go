package ekcert

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"math/big"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

// newKey is the same in every process, so that a fuzzer's input keeps its meaning.
func newKey(t testing.TB, seed byte) (*ecdsa.PublicKey, identity.Digest) {
	t.Helper()
	key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), bytes.Repeat([]byte{seed}, 32))
	check(t, err)
	der, err := x509.MarshalPKIXPublicKey(key.Public())
	check(t, err)
	return &key.PublicKey, sha256.Sum256(der)
}

func marshal[T any](t testing.TB, value T) []byte {
	t.Helper()
	der, err := asn1.Marshal(value)
	check(t, err)
	return der
}

func asPEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

// resigned replaces bytes in the signed part with as many others.
func resigned(t testing.TB, ca *tpmtest.CA, der []byte, old, replacement string) []byte {
	t.Helper()
	var cert struct {
		Signed, Algorithm asn1.RawValue
		Signature         asn1.BitString
	}
	_, err := asn1.Unmarshal(bytes.Replace(der, []byte(old), []byte(replacement), 1), &cert)
	check(t, err)
	digest := sha256.Sum256(cert.Signed.FullBytes)
	signature, err := ca.Key.Sign(rand.Reader, digest[:], crypto.SHA256)
	check(t, err)
	cert.Signature = asn1.BitString{Bytes: signature, BitLength: 8 * len(signature)}
	der = marshal(t, cert)
	if _, err := x509.ParseCertificate(der); err == nil {
		t.Fatal("Go parses this certificate as it is")
	}
	return der
}

// storedForms returns a certificate for key in each form that a chip or a tool leaves it in.
func storedForms(t testing.TB, ca *tpmtest.CA, key crypto.PublicKey) map[string][]byte {
	der := ca.Certify(key, func(c *x509.Certificate) { c.SerialNumber = big.NewInt(0x11223344) })
	header := binary.BigEndian.AppendUint16([]byte{0x10, 1, 0}, uint16(len(der)+2))
	padding := bytes.Repeat([]byte{0xff}, 400)
	return map[string][]byte{
		"DER":                      der,
		"PEM after text":           append([]byte("subject=\r\n"), asPEM("CERTIFICATE", der)...),
		"PEM of the padded index":  asPEM("CERTIFICATE", slices.Concat(der, padding)),
		"padded with ones":         slices.Concat(der, padding),
		"padded with zeros":        slices.Concat(der, make([]byte, 400)),
		"followed by rubbish":      slices.Concat(der, []byte("0rubbish")),
		"behind the TCG's header":  slices.Concat(header, []byte{0x10, 2}, der, padding),
		"behind a short header":    slices.Concat(header, der),
		"in an OCTET STRING":       slices.Concat(marshal(t, der), padding),
		"with a negative serial":   resigned(t, ca, der, "\x11\x22\x33\x44", "\x91\x22\x33\x44"),
		"with a serial that is 00": resigned(t, ca, der, "\x11\x22\x33\x44", "\x00\x00\x33\x44"),
	}
}

func TestEveryStoredFormOfACertificateYieldsItsKeyAndVerifies(t *testing.T) {
	ca := tpmtest.NewCA(t, "maker")
	key, hash := newKey(t, 1)
	for name, data := range storedForms(t, ca, key) {
		ek, err := Parse(data)
		if err != nil || ek.Hash != hash || ek.Type != "ecc-p256" || ek.TPM != (TPM{"IBM", "swtpm", "id:00010002"}) {
			t.Errorf("%s: got %s %s %+v, %v", name, ek.Hash, ek.Type, ek.TPM, err)
		}
		if err := trusting(t, ca.PEM()).Verify(hash, data, nil); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func keyForms(t testing.TB, key *ecdsa.PublicKey) map[string][]byte {
	der, err := x509.MarshalPKIXPublicKey(key)
	check(t, err)
	point, err := key.Bytes()
	check(t, err)
	public := tpm2.ECCEKTemplate
	public.Unique = tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{
		X: tpm2.TPM2BECCParameter{Buffer: point[1:33]}, Y: tpm2.TPM2BECCParameter{Buffer: point[33:]},
	})
	return map[string][]byte{
		"DER": der, "PEM": asPEM("PUBLIC KEY", der),
		"TPMT_PUBLIC": tpm2.Marshal(public), "TPM2B_PUBLIC": tpm2.Marshal(tpm2.New2B(public)),
	}
}

func TestEveryFormOfAKeyYieldsItsHashAndIsNoCertificate(t *testing.T) {
	key, hash := newKey(t, 1)
	for name, data := range keyForms(t, key) {
		if ek, err := Parse(data); err != nil || ek.Hash != hash || ek.Certificate != nil {
			t.Errorf("%s: got %+v, %v", name, ek, err)
		}
		if trusting(t, tpmtest.NewCA(t, "maker").PEM()).Verify(hash, data, nil) == nil {
			t.Errorf("%s passed for a certificate", name)
		}
	}
}

func TestOtherFilesAreRefusedWithTheirCause(t *testing.T) {
	ca := tpmtest.NewCA(t, "maker")
	key, _ := newKey(t, 1)
	der := ca.Certify(key)
	for name, test := range map[string]struct {
		data []byte
		want string
	}{
		"nothing":            {nil, "neither"},
		"text":               {[]byte("0123 hello"), "neither"},
		"half a certificate": {der[:len(der)/2], "neither"},
		"too much":           {append(der, make([]byte, MaxSize)...), "the limit is"},
		"a CA":               {ca.PEM(), "of a CA"},
		"a damaged field":    {bytes.Replace(der, []byte{0x17, 0x0d}, []byte{0x16, 0x0d}, 1), "damaged"},
		"a bare template":    {tpm2.Marshal(tpm2.ECCEKTemplate), "not valid"},
	} {
		if _, err := Parse(test.data); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
}

func TestOnlyAChainFromATrustedCAToTheKeyVerifies(t *testing.T) {
	root, impostor := tpmtest.NewCA(t, "maker"), tpmtest.NewCA(t, "maker")
	plant := root.Sub("plant")
	line := plant.Sub("line")
	key, hash := newKey(t, 1)
	other, _ := newKey(t, 2)
	long := func(c *x509.Certificate) {
		c.NotBefore, c.NotAfter = time.Now().AddDate(-20, 0, 0), time.Now().AddDate(-10, 0, 0)
	}
	closed := root.Sub("closed plant", long)
	device := root.Sub("a device", func(c *x509.Certificate) { c.IsCA = false })
	tampered := bytes.Replace(root.Certify(key), []byte("swtpm"), []byte("other"), 1)
	// Its issuer's name has members out of order, as Nuvoton's has.
	unsorted := root.Sub("", func(c *x509.Certificate) {
		c.RawSubject = []byte("\x30\x17\x31\x15\x30\x09\x06\x03\x55\x04\x0a\x13\x02ZZ\x30\x08\x06\x03\x55\x04\x03\x13\x01A")
	})

	for name, test := range map[string]struct {
		certificate, intermediates []byte
		want                       error
	}{
		"from the root":            {root.Certify(key), nil, nil},
		"through two padded CAs":   {line.Certify(key), slices.Concat(line.Certificate.Raw, []byte{0xff, 0xff, 0}, plant.Certificate.Raw, []byte("junk")), nil},
		"with its chain in a file": {append(asPEM("CERTIFICATE", plant.Certify(key)), plant.PEM()...), nil, nil},
		"expired":                  {closed.Certify(key, long), closed.PEM(), nil},
		"with no key usage":        {root.Certify(key, func(c *x509.Certificate) { c.UnknownExtKeyUsage, c.KeyUsage = nil, 0 }), nil, nil},
		"from an unsorted name":    {unsorted.Certify(key), unsorted.PEM(), nil},

		"absent":                     {nil, root.PEM(), ErrAbsent},
		"a blank index":              {bytes.Repeat([]byte{0xff}, 1600), nil, ErrAbsent},
		"unparsable":                 {[]byte("junk"), nil, ErrFormat},
		"for another key":            {root.Certify(other), nil, ErrOtherKey},
		"behind another key's":       {append(root.Certify(other), impostor.Certify(key)...), nil, ErrOtherKey},
		"before another key's":       {append(impostor.Certify(key), root.Certify(other)...), nil, ErrUntrusted},
		"changed after signing":      {tampered, nil, ErrUntrusted},
		"from a CA of the same name": {impostor.Certify(key), nil, ErrUntrusted},
		"bringing its own root":      {impostor.Certify(key), impostor.PEM(), ErrUntrusted},
		"with a gap in its chain":    {line.Certify(key), line.PEM(), ErrUntrusted},
		"from one that is no CA":     {device.Certify(key), device.PEM(), ErrUntrusted},
		"with too long a list":       {plant.Certify(key), append(bytes.Repeat(impostor.PEM(), maxIntermediates), plant.PEM()...), ErrUntrusted},
		"with an unknown critical extension": {root.Certify(key, func(c *x509.Certificate) {
			c.ExtraExtensions = append(c.ExtraExtensions, pkix.Extension{Id: asn1.ObjectIdentifier{1, 2, 3}, Critical: true})
		}), nil, ErrUntrusted},
	} {
		if err := trusting(t, root.PEM()).Verify(hash, test.certificate, test.intermediates); !errors.Is(err, test.want) {
			t.Errorf("%s: got %v, want %v", name, err, test.want)
		}
	}
	if err := new(Authorities).Verify(hash, root.Certify(key), root.PEM()); !errors.Is(err, ErrUntrusted) {
		t.Errorf("with no authority: %v", err)
	}
}

func wantOneLine(t *testing.T, err error) {
	t.Helper()
	if text := err.Error(); len(text) > 5000 || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' }) {
		t.Fatalf("got %q, want one short line", text)
	}
}

func FuzzParse(f *testing.F) {
	key, _ := newKey(f, 1)
	for _, forms := range []map[string][]byte{storedForms(f, tpmtest.NewCA(f, "maker"), key), keyForms(f, key)} {
		for _, data := range forms {
			f.Add(data)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		ek, err := Parse(data)
		if err != nil {
			wantOneLine(t, err)
		} else if ek.Certificate != nil {
			if again, err := Parse(ek.Certificate.Raw); err != nil || again.Hash != ek.Hash {
				t.Fatalf("the bare certificate gives %s, %v; want %s", again.Hash, err, ek.Hash)
			}
		}
	})
}

// The trusted CA has certified another key only, so nothing may verify.
func FuzzVerify(f *testing.F) {
	root, impostor := tpmtest.NewCA(f, "maker"), tpmtest.NewCA(f, "maker")
	key, hash := newKey(f, 1)
	other, _ := newKey(f, 2)
	plant := impostor.Sub("plant")
	f.Add(root.Certify(other), root.Certificate.Raw)
	for _, data := range storedForms(f, plant, key) {
		f.Add(data, slices.Concat(plant.Certificate.Raw, impostor.Certificate.Raw))
	}
	authorities := trusting(f, root.PEM())
	f.Fuzz(func(t *testing.T, certificate, intermediates []byte) {
		err := authorities.Verify(hash, certificate, intermediates)
		if err == nil {
			t.Fatal("it verified")
		}
		wantOneLine(t, err)
	})
}
