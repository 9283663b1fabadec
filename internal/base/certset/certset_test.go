package certset_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

func TestOnlyReadableSkipsADamagedCertificate(t *testing.T) {
	text := []byte("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n" + svidtest.NewCA(t).PEM())
	if set, err := certset.Parse(text); err == nil || set != nil {
		t.Errorf("Parse gave %d certificates, and %v", len(set), err)
	}
	if set := certset.Readable(text); len(set) != 1 {
		t.Errorf("Readable gave %d certificates", len(set))
	}
}

func TestOnlyReadSmallKeepsARepeatedCertificate(t *testing.T) {
	ca, path := svidtest.NewCA(t).PEM(), filepath.Join(t.TempDir(), "ca.crt")
	if err := os.WriteFile(path, []byte(ca+ca), 0o600); err != nil {
		t.Fatal(err)
	}
	once, _ := certset.Read(path)
	twice, _ := certset.ReadSmall(path)
	if len(once) != 1 || len(twice) != 2 {
		t.Errorf("Read gave %d, and ReadSmall %d", len(once), len(twice))
	}
}
