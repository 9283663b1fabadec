package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"
	agentv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/agent/v1"
	"github.com/spiffe/spire-api-sdk/proto/spire/api/types"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

// popMessage is the challenge of SPIRE's x509pop attestor, and the response.
type popMessage struct {
	Signature struct {
		Nonce []byte `json:"nonce"`
		R     []byte `json:"r"`
		S     []byte `json:"s"`
	} `json:"ecdsa_signature"`
}

// newPOPIdentity returns a certificate that is its own CA, which is the least to verify.
func newPOPIdentity() (certificatePEM, keyPEM string, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "floor"}, NotAfter: time.Now().Add(time.Hour), KeyUsage: x509.KeyUsageDigitalSignature}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return "", "", err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})),
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})), err
}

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

func newCSR() ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
}

// attestByPOP attests as a SPIRE agent with the x509pop plugin does, on a new connection.
func attestByPOP(ctx context.Context, server serverconn.Server, own tls.Certificate, csr []byte) error {
	config := tlsconfig.TLSClientConfig(server.Bundle, tlsconfig.AuthorizeID(identity.ServerID(server.Bundle.TrustDomain())))
	conn, err := grpc.NewClient("passthrough:///"+server.Address, grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy())
	if err != nil {
		return err
	}
	defer conn.Close()
	call, err := agentv1.NewAgentClient(conn).AttestAgent(ctx)
	if err != nil {
		return err
	}
	payload, err := json.Marshal(map[string][][]byte{"certificates": own.Certificate})
	if err != nil {
		return err
	}
	// A failed Send shows in the next Recv.
	_ = call.Send(&agentv1.AttestAgentRequest{Step: &agentv1.AttestAgentRequest_Params_{Params: &agentv1.AttestAgentRequest_Params{
		Data:   &types.AttestationData{Type: "x509pop", Payload: payload},
		Params: &agentv1.AgentX509SVIDParams{Csr: csr},
	}}})
	reply, err := call.Recv()
	if err != nil {
		return err
	}
	response, err := answerPOP(reply.GetChallenge(), own.PrivateKey.(*ecdsa.PrivateKey))
	if err != nil {
		return err
	}
	_ = call.Send(&agentv1.AttestAgentRequest{Step: &agentv1.AttestAgentRequest_ChallengeResponse{ChallengeResponse: response}})
	if reply, err = call.Recv(); err == nil && reply.GetResult() == nil {
		return errors.New("the x509pop attestation gave no SVID")
	}
	return err
}

func answerPOP(challenge []byte, key *ecdsa.PrivateKey) ([]byte, error) {
	var theirs, ours popMessage
	if err := json.Unmarshal(challenge, &theirs); err != nil {
		return nil, err
	}
	ours.Signature.Nonce = make([]byte, len(theirs.Signature.Nonce))
	_, _ = rand.Read(ours.Signature.Nonce) // never fails
	digest := sha256.Sum256(slices.Concat(theirs.Signature.Nonce, ours.Signature.Nonce))
	r, s, err := ecdsa.Sign(rand.Reader, key, digest[:])
	if err != nil {
		return nil, err
	}
	ours.Signature.R, ours.Signature.S = r.Bytes(), s.Bytes()
	return json.Marshal(ours)
}
