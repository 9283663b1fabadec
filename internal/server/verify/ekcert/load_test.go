package ekcert

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/testkit/tpmtest"
)

func write(t *testing.T, dir, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(dir, name)
	check(t, os.WriteFile(path, data, 0o600))
	return path
}

func TestAFolderYieldsTheCAsOfItsCertificateFiles(t *testing.T) {
	dir, ca := t.TempDir(), tpmtest.NewCA(t, "maker")
	write(t, dir, "bundle.pem", append([]byte("# two\n"), append(ca.PEM(), ca.Sub("plant").PEM()...)...))
	write(t, dir, "PLANT.CER", ca.Sub("other plant").Certificate.Raw)
	write(t, dir, "README.md", []byte("where these came from"))
	write(t, dir, ".bundle.pem", []byte("an editor's"))
	a, err := LoadAuthorities(dir)
	check(t, err)
	if a.Len() != 3 {
		t.Errorf("got %d CAs, want 3", a.Len())
	}
}

func TestAFolderOfSeveralTimesEveryManufacturersCAsIsRead(t *testing.T) {
	const everyManufacturer = 4 << 20
	dir, ca := t.TempDir(), tpmtest.NewCA(t, "maker")
	for _, name := range []string{"a.der", "b.der", "c.der", "d.der"} {
		write(t, dir, name, append(ca.Sub(name).Certificate.Raw, make([]byte, everyManufacturer)...))
	}
	if a, err := LoadAuthorities(dir); err != nil || a.Len() != 4 {
		t.Errorf("got %v, %v", a, err)
	}
}

func TestUnusableAuthoritiesAreRefusedWithFileAndCause(t *testing.T) {
	dir, ca := t.TempDir(), tpmtest.NewCA(t, "maker")
	check(t, syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o600))
	for path, want := range map[string]string{
		filepath.Join(dir, "absent"):                              "no such file",
		filepath.Join(dir, "pipe"):                                "not a regular file",
		t.TempDir():                                               "no file that ends in",
		write(t, dir, "empty", nil):                               "no certificate",
		write(t, dir, "page", []byte("<html>404</html>")):         "no certificate",
		write(t, dir, "cut", append(ca.PEM(), ca.PEM()[:200]...)): "cut short",
		write(t, dir, "key", append(ca.PEM(), asPEM("PRIVATE KEY", []byte{1})...)):  "certificate 2",
		write(t, dir, "huge", append(ca.PEM(), make([]byte, MaxAuthorityBytes)...)): "more than",
	} {
		if _, err := LoadAuthorities(path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: got %v, want %q", path, err, want)
		}
	}
}

func TestASourceFollowsItsFilesAndKeepsTheLastGoodOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, ca := t.TempDir(), tpmtest.NewCA(t, "maker")
		var source Source
		want := func(count int, broken bool) {
			t.Helper()
			time.Sleep(rereadAfter)
			a, err := source.Current(dir)
			if (a == nil) != (count == 0) || a != nil && a.Len() != count || (err != nil) != broken {
				t.Fatalf("got %+v, %v; want %d CAs", a, err, count)
			}
		}
		want(0, true)
		write(t, dir, "a.pem", ca.PEM())
		want(1, false)
		second := write(t, dir, "b.pem", nil)
		want(1, true)
		write(t, dir, "b.pem", ca.Sub("plant").PEM())
		want(2, false)
		check(t, os.Remove(second))
		want(1, false)
	})
}
