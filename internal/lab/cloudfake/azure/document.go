package azure

import (
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/json"
	"math/big"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

const timeLayout = "01/02/06 15:04:05 -0000"

// Document is an attested document before it is signed. A test may change any of it.
type Document struct {
	Nonce, VMID, Subscription, CreatedOn, ExpiresOn string
	// Signers each sign it, and Bag holds the certificates that are sent along.
	Signers, Bag []*x509.Certificate
}

// Document returns what a VM's metadata service would sign now.
func (c *Cloud) Document(id cloud.ID, nonce string) Document {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.document(c.vms[id], nonce)
}

// document has the hardest times that a real one allows for: its six hours end as it is asked for.
func (c *Cloud) document(v *vm, nonce string) Document {
	now := time.Now().UTC()
	return Document{
		Nonce: nonce, VMID: v.uuid, Subscription: subscription,
		CreatedOn: now.Add(-6 * time.Hour).Format(timeLayout), ExpiresOn: now.Format(timeLayout),
		Signers: []*x509.Certificate{c.authority.signer}, Bag: []*x509.Certificate{c.authority.signer},
	}
}

func pkcs(kind, number int) asn1.ObjectIdentifier {
	return asn1.ObjectIdentifier{1, 2, 840, 113549, 1, kind, number}
}

var (
	oidData       = pkcs(7, 1)
	oidSignedData = pkcs(7, 2)
	rsaEncryption = pkix.AlgorithmIdentifier{Algorithm: pkcs(1, 1), Parameters: asn1.NullRawValue}
	// Azure names this signature algorithm where a digest algorithm belongs.
	sha256WithRSA = pkix.AlgorithmIdentifier{Algorithm: pkcs(1, 11), Parameters: asn1.NullRawValue}
)

type contentInfo[T any] struct {
	Type    asn1.ObjectIdentifier
	Content T `asn1:"explicit,tag:0"`
}

type signedData struct {
	Version      int
	Digests      []pkix.AlgorithmIdentifier `asn1:"set"`
	Content      contentInfo[[]byte]
	Certificates asn1.RawValue
	Signers      []signerInfo `asn1:"set"`
}

// signerInfo has no signed attributes, like Azure's.
type signerInfo struct {
	Version            int
	Certificate        issuerAndSerial
	Digest, Encryption pkix.AlgorithmIdentifier
	Signature          []byte
}

type issuerAndSerial struct {
	Issuer asn1.RawValue
	Serial *big.Int
}

// Sign returns the document in PKCS#7.
func (d Document) Sign() []byte {
	content := must(json.Marshal(object{
		"licenseType": "", "nonce": d.Nonce, "plan": object{"name": "", "product": "", "publisher": ""}, "sku": "",
		"subscriptionId": d.Subscription, "timeStamp": object{"createdOn": d.CreatedOn, "expiresOn": d.ExpiresOn}, "vmId": d.VMID,
	}))
	signed := signedData{
		Version:      1,
		Digests:      []pkix.AlgorithmIdentifier{sha256WithRSA},
		Content:      contentInfo[[]byte]{oidData, content},
		Certificates: asn1.RawValue{Class: asn1.ClassContextSpecific, IsCompound: true},
	}
	for _, certificate := range d.Bag {
		signed.Certificates.Bytes = append(signed.Certificates.Bytes, certificate.Raw...)
	}
	digest := sha256.Sum256(content)
	for _, signer := range d.Signers {
		signed.Signers = append(signed.Signers, signerInfo{
			Version:     1,
			Certificate: issuerAndSerial{asn1.RawValue{FullBytes: signer.RawIssuer}, signer.SerialNumber},
			Digest:      sha256WithRSA, Encryption: rsaEncryption,
			Signature: must(rsa.SignPKCS1v15(nil, signingKey(), crypto.SHA256, digest[:])),
		})
	}
	return must(asn1.Marshal(contentInfo[signedData]{oidSignedData, signed}))
}
