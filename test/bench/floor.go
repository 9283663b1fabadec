package main

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/google/go-tpm/tpm2"
	"github.com/google/go-tpm/tpm2/transport"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/internal/node/serverconn"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/pkg/workload"
)

// floor is the least that any attested rotation does. It runs none of the
// daemon's code, and leaves out all that can be prepared: loading the TPM's
// keys, making the challenge, reading files.
type floor struct {
	ek, ak    tpm2.TPMSContext
	server    serverconn.Server
	pop       tls.Certificate
	clusterCA *x509.CertPool
}

func newFloor() (f *floor, err error) {
	f = new(floor)
	if f.server, err = serverconn.Load("", lab.SPIREAddress, spiffeid.RequireTrustDomainFromString(lab.TrustDomain)); err != nil {
		return nil, err
	}
	if f.pop, err = tls.LoadX509KeyPair(popFile, popFile); err != nil {
		return nil, err
	}
	ca, err := certset.Read(layout.KubeletCAFile)
	if err != nil {
		return nil, err
	}
	f.clusterCA = ca.Pool()
	return f, withTPM(func(chip transport.TPM) (err error) {
		if f.ek, err = savePrimary(chip, tpm2.RSAEKTemplate); err == nil {
			f.ak, err = savePrimary(chip, tpmwire.AKTemplate())
		}
		return err
	})
}

func (f *floor) run(ctx context.Context, credential *workload.Credential) (total time.Duration, err error) {
	timed := func(step func() error) error {
		start := time.Now()
		defer func() { total += time.Since(start) }()
		return step()
	}
	csr, err := newCSR()
	if err != nil {
		return 0, err
	}
	content := credential.PEM()
	err = errors.Join(
		withTPM(func(chip transport.TPM) error { return f.activateAndQuote(chip, timed) }),
		timed(func() error { return attestByPOP(ctx, f.server, f.pop, csr) }),
		timed(func() error { return f.request(ctx, *credential.TLS()) }),
		timed(func() error { return writeSynced(layout.StateDir+"/floor", content) }),
		os.Remove(layout.StateDir+"/floor"))
	return total, err
}

// withTPM has the TPM to itself: swtpm serves one connection at a time.
func withTPM(use func(transport.TPM) error) error {
	conn, err := net.Dial("unix", lab.TPMSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	return use(transport.FromReadWriter(conn))
}

func savePrimary(chip transport.TPM, template tpm2.TPMTPublic) (tpm2.TPMSContext, error) {
	created, err := tpm2.CreatePrimary{PrimaryHandle: tpm2.TPMRHEndorsement, InPublic: tpm2.New2B(template)}.Execute(chip)
	if err != nil {
		return tpm2.TPMSContext{}, err
	}
	defer flush(chip, created.ObjectHandle)
	saved, err := tpm2.ContextSave{SaveHandle: created.ObjectHandle}.Execute(chip)
	if err != nil {
		return tpm2.TPMSContext{}, err
	}
	return saved.Context, nil
}

func loadKey(chip transport.TPM, saved tpm2.TPMSContext) (tpm2.NamedHandle, *tpm2.TPMTPublic, error) {
	loaded, err := tpm2.ContextLoad{Context: saved}.Execute(chip)
	if err != nil {
		return tpm2.NamedHandle{}, nil, err
	}
	read, err := tpm2.ReadPublic{ObjectHandle: loaded.LoadedHandle}.Execute(chip)
	if err != nil {
		return tpm2.NamedHandle{}, nil, err
	}
	public, err := read.OutPublic.Contents()
	return tpm2.NamedHandle{Handle: loaded.LoadedHandle, Name: read.Name}, public, err
}

func flush(chip transport.TPM, handle tpm2.TPMHandle) {
	_, _ = tpm2.FlushContext{FlushHandle: handle}.Execute(chip) // or the daemon does
}

func (f *floor) activateAndQuote(chip transport.TPM, timed func(func() error) error) error {
	ek, ekPublic, err := loadKey(chip, f.ek)
	if err != nil {
		return err
	}
	defer flush(chip, ek.Handle)
	ak, _, err := loadKey(chip, f.ak)
	if err != nil {
		return err
	}
	defer flush(chip, ak.Handle)
	encapsulation, err := tpm2.ImportEncapsulationKey(ekPublic)
	if err != nil {
		return err
	}
	blob, seed, err := tpm2.CreateCredential(rand.Reader, encapsulation, ak.Name.Buffer, make([]byte, 32))
	if err != nil {
		return err
	}
	pcrs, err := tpmwire.Select(tpmwire.SHA256, tpmwire.BootPCRs())
	if err != nil {
		return err
	}
	policy := tpm2.Policy(tpm2.TPMAlgSHA256, 16, func(chip transport.TPM, session tpm2.TPMISHPolicy, nonce tpm2.TPM2BNonce) error {
		_, err := tpm2.PolicySecret{AuthHandle: tpm2.TPMRHEndorsement, PolicySession: session, NonceTPM: nonce}.Execute(chip)
		return err
	})
	return timed(func() error {
		_, activation := tpm2.ActivateCredential{
			ActivateHandle: ak,
			KeyHandle:      tpm2.AuthHandle{Handle: ek.Handle, Name: ek.Name, Auth: policy},
			CredentialBlob: tpm2.TPM2BIDObject{Buffer: blob},
			Secret:         tpm2.TPM2BEncryptedSecret{Buffer: seed},
		}.Execute(chip)
		_, quote := tpm2.Quote{SignHandle: ak, QualifyingData: tpm2.TPM2BData{Buffer: make([]byte, 32)}, PCRSelect: pcrs}.Execute(chip)
		return errors.Join(activation, quote)
	})
}

func (f *floor) request(ctx context.Context, certificate tls.Certificate) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, lab.APIServer+"/apis/authentication.k8s.io/v1/selfsubjectreviews",
		strings.NewReader(`{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}`))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	once := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: f.clusterCA, Certificates: []tls.Certificate{certificate}}}
	response, err := once.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusCreated {
		return fmt.Errorf("the API server answers %s", response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

func writeSynced(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Sync(), file.Close())
}
