package kubeadmconfig

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	handshakeTimeout = 10 * time.Second
	outputsHint      = "grant this host the identity, add the output of the example control-plane/config.yaml, and see `spirelet status`"
)

// CheckFiles tries, on this host, the files that the configuration names for an
// external etcd and for clients on SVIDs. It reports each thing that works.
func (c *Config) CheckFiles(ctx context.Context, root layout.Root, report func(format string, args ...any)) error {
	var faults []error
	checked := 0
	try := func(what string, err error) {
		if checked++; err != nil {
			faults = append(faults, fmt.Errorf("%s: %w", what, err))
		} else {
			report("%s: ok", what)
		}
	}
	for _, cl := range clients {
		if c.uses(cl) {
			try(string(cl.name), hint.Wrap(cl.checkOutput(root), outputsHint))
		}
	}
	if c.localEtcd().get(etcdTrustFlag).String() == c.etcdTrustFile() {
		try("etcd's CA file", hint.Wrap(c.checkEtcdTrust(root), outputsHint))
		for _, name := range layout.EtcdClientNames() {
			try(name, hint.Wrap(checkEtcdName(root.Path(path.Join(c.certificatesDir(), name))), "run `spirelet control-plane prepare-etcd`"))
		}
	}
	endpoints, err := c.secureEndpoints()
	if err != nil {
		return err
	}
	for _, files := range slices.Compact([]etcdFiles{c.apiServerFiles(), c.externalFiles()}) {
		if len(endpoints) == 0 || files.cert == "" {
			continue
		}
		config, err := files.load(root)
		if try("the files for etcd", hint.Wrap(err, "run this on a control-plane host; etcd.external's caFile, certFile and keyFile can name other files")); err != nil {
			continue
		}
		for _, endpoint := range endpoints {
			try(fmt.Sprintf("a handshake with %s, as %s", endpoint, files.cert), handshake(ctx, endpoint, config))
		}
	}
	if checked == 0 {
		report("nothing, since this has no external etcd on https and no client on SVIDs")
	}
	return errors.Join(faults...)
}

func (cl client) checkOutput(root layout.Root) error {
	if cl.hasKubeconfig() {
		_, err := os.Stat(root.Path(cl.file))
		return err
	}
	_, err := loadPair(root, cl.file, cl.file)
	if err == nil && cl.name == EtcdClient {
		err = checkEtcdName(root.Path(cl.file))
	}
	return err
}

func checkEtcdName(file string) error {
	chain, err := certset.ReadSmall(file)
	if err == nil && chain[0].VerifyHostname(identity.EtcdClientName) != nil {
		return fmt.Errorf("%s lacks the name %s, so etcd would refuse it", file, identity.EtcdClientName)
	}
	return err
}

// checkEtcdTrust makes sure that etcd will know the CAs of both kinds of client.
func (c *Config) checkEtcdTrust(root layout.Root) error {
	trusted, err := loadPool(root, c.etcdTrustFile())
	if err != nil {
		return err
	}
	for _, file := range []string{layout.APIServerEtcdClientFile, path.Join(c.certificatesDir(), layout.EtcdClientNames()[0])} {
		chain, err := certset.ReadSmall(root.Path(file))
		if err != nil {
			return err
		}
		options := x509.VerifyOptions{Roots: trusted, Intermediates: chain[1:].Pool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
		if _, err := chain[0].Verify(options); err != nil {
			return fmt.Errorf("%s does not verify against %s: %w", file, c.etcdTrustFile(), err)
		}
	}
	return nil
}

func loadPool(root layout.Root, file string) (*x509.CertPool, error) {
	certificates, err := certset.ReadSmall(root.Path(file))
	return certificates.Pool(), err
}

func loadPair(root layout.Root, cert, key string) (*tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(root.Path(cert), root.Path(key))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", strings.Join(slices.Compact([]string{cert, key}), " and "), err)
	}
	if now := time.Now(); now.Before(pair.Leaf.NotBefore) || now.After(pair.Leaf.NotAfter) {
		return nil, fmt.Errorf("%s is valid only from %s to %s", cert, pair.Leaf.NotBefore.Format(time.RFC3339), pair.Leaf.NotAfter.Format(time.RFC3339))
	}
	return &pair, nil
}

func (f etcdFiles) load(root layout.Root) (*tls.Config, error) {
	roots, caErr := loadPool(root, f.ca)
	pair, pairErr := loadPair(root, f.cert, f.key)
	// As the API server does, it shows its certificate whichever CAs etcd asks for.
	show := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	return &tls.Config{RootCAs: roots, GetClientCertificate: show, MinVersion: tls.VersionTLS12}, errors.Join(caErr, pairErr)
}

// handshake sends a request and accepts any answer: in TLS 1.3 a client learns only
// from the answer that its certificate was refused.
func handshake(ctx context.Context, endpoint string, config *tls.Config) error {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimSuffix(endpoint, "/")+"/version", nil)
	if err != nil {
		return err
	}
	transport := &http.Transport{TLSClientConfig: config.Clone(), ForceAttemptHTTP2: true, DisableKeepAlives: true}
	response, err := transport.RoundTrip(request)
	if err == nil {
		return response.Body.Close()
	}
	if _, theirs := errors.AsType[*tls.CertificateVerificationError](err); theirs {
		return hint.Wrap(err, "caFile must hold the CA of etcd's serving certificate, and that certificate the endpoint's name")
	}
	return hint.Wrap(err, "if etcd runs, its log says why it refused: the certificate needs the client usage, and a CA in etcd's --trusted-ca-file")
}
