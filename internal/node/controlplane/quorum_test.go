//go:build lab

package controlplane

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/kubetest"
	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// peerPEM returns a key and a certificate that is its own CA.
func peerPEM(t *testing.T) string {
	key, err := identity.NewKey()
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	template.Subject.CommonName = "peer"
	der, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	keyDER, keyErr := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(certErr, keyErr); err != nil {
		t.Fatal(err)
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})) + string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
}

func TestARealEtcdTellsWhetherItCanSpareAMember(t *testing.T) {
	dir, peer := layout.Root(t.TempDir()), peerPEM(t)
	put(t, dir, "peer.pem", peer)
	put(t, dir, "ca.crt", string(certset.Readable([]byte(peer)).PEM()))
	var cluster []string
	args, stops := make([][]string, 3), make([]func(), 3)
	for i := range args {
		name, url, client := fmt.Sprint("cp", i), "https://"+spiretest.FreeAddress(t), "http://"+spiretest.FreeAddress(t)
		cluster = append(cluster, name+"="+url)
		args[i] = []string{
			"--name=" + name, "--data-dir=" + dir.Path(name), "--unsafe-no-fsync", "--listen-client-urls=" + client, "--advertise-client-urls=" + client,
			"--listen-peer-urls=" + url, "--initial-advertise-peer-urls=" + url, "--listen-metrics-urls=http://" + spiretest.FreeAddress(t), "--peer-client-cert-auth=true",
			"--peer-cert-file=" + dir.Path("peer.pem"), "--peer-key-file=" + dir.Path("peer.pem"), "--peer-trusted-ca-file=" + dir.Path("ca.crt"),
		}
	}
	start := func(i int) {
		stops[i] = kubetest.Run(t, "etcd", append(args[i], "--initial-cluster="+strings.Join(cluster, ","))...)
	}
	ready := func(i int) {
		spiretest.Eventually(t, "a ready member", func() bool { return memberReady(t.Context(), args[i]) })
	}
	read := func(i int) quorum {
		q, err := readQuorum(t.Context(), "", args[i])
		if err != nil {
			t.Fatal(err)
		}
		return q
	}
	start(0)
	start(1)
	ready(0)
	ready(1)
	if err := read(0).check(); err == nil {
		t.Error("a member that has never been seen counts as up")
	}
	start(2)
	ready(2)
	ranks := []int{read(0).rank, read(1).rank, read(2).rank}
	if slices.Sort(ranks); !slices.Equal(ranks, []int{0, 1, 2}) || read(0).check() != nil {
		t.Errorf("with all up, the ranks are %v: %v", ranks, read(0).check())
	}
	stops[2]()
	if err := read(0).check(); err == nil || !strings.Contains(err.Error(), `"cp2"`) {
		t.Errorf("with cp2 down: %v", err)
	}
	stops[1]()
	if err := read(0).check(); err != nil || memberReady(t.Context(), args[0]) {
		t.Errorf("with no quorum, it is ready or waits: %v", err)
	}
}
