package kubetest

import (
	"net"
	"path/filepath"
	"slices"
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/spiretest"
)

// StartEtcd runs etcd with these extra flags, and returns its client URL once it
// listens. The scheme is http, or https if the flags name a certificate.
func StartEtcd(t testing.TB, scheme string, flags ...string) string {
	t.Helper()
	address, peer := spiretest.FreeAddress(t), "http://"+spiretest.FreeAddress(t)
	url := scheme + "://" + address
	Run(t, "etcd", slices.Concat([]string{
		"--data-dir", filepath.Join(t.TempDir(), "etcd"), "--unsafe-no-fsync", "--listen-client-urls", url, "--advertise-client-urls", url,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default=" + peer,
	}, flags)...)
	spiretest.Eventually(t, "etcd", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return url
}
