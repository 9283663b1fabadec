package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"time"
)

// newPOPFleet returns a CA for SPIRE's x509pop attestor, and a certificate from it for each node.
func newPOPFleet(size int) (authorityPEM []byte, nodes []tls.Certificate, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	ca := &x509.Certificate{Subject: pkix.Name{CommonName: "ca"}, NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true}
	for i := range size {
		template := &x509.Certificate{Subject: pkix.Name{CommonName: fmt.Sprint("node-", i)}, NotAfter: ca.NotAfter, KeyUsage: x509.KeyUsageDigitalSignature}
		// SPIRE tells nodes apart by their certificates, so one key serves for all.
		der, err := x509.CreateCertificate(rand.Reader, template, ca, key.Public(), key)
		if err != nil {
			return nil, nil, err
		}
		nodes = append(nodes, tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key})
	}
	der, err := x509.CreateCertificate(rand.Reader, ca, ca, key.Public(), key)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nodes, err
}
