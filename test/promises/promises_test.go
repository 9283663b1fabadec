// Package promises checks that what worked with a release, and what a release
// stored, still works. docs/develop/contributing.md says how testdata may change.
package promises

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/identity"
)

// Values that several samples hold.
var (
	then      = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	addresses = []netip.Addr{netip.MustParseAddr("10.0.1.7"), netip.MustParseAddr("fd00:1::7")}
	rack      = identity.Machine{Kind: "tpm", ID: strings.Repeat("1", 64)}
	vm        = identity.Machine{Kind: "aws", ID: "123456789012/eu-west-1/i-0123456789abcdef0", HostKey: strings.Repeat("2", 64)}
)

// The keys of the samples' CAs.
const (
	spireRoot = "sha256:80941c9776508a8e357fe53c90c1fcc0719c302b02341f0b85d250694ac446d7"
	clusterCA = "sha256:c3102082644c5f778e9ba10afcbc42cd8e0d9bc08d7eadcacabe90e654191410"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got\n%+v\nwant\n%+v", got, want)
	}
}

// prints compares values by how they print.
func prints(t *testing.T, want string, values ...any) {
	t.Helper()
	same(t, strings.TrimSpace(fmt.Sprintln(values...)), want)
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func decode[T any](t *testing.T, data []byte) (value T) {
	t.Helper()
	must(t, json.Unmarshal(data, &value))
	return value
}
