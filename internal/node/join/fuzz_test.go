package join

import (
	"net/netip"
	"slices"
	"testing"
)

// FuzzNodeIP wants only what the kubelet takes, in a form that reads back the same.
func FuzzNodeIP(f *testing.F) {
	for _, seed := range []string{"", "10.0.0.1", " 10.0.0.1, fd00::1,", "::", "0.0.0.0,fd00::1", "::ffff:10.0.0.1,10.0.0.2", "fe80::1%eth0"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parseNodeIP(text)
		if err != nil {
			return
		}
		odd := func(a netip.Addr) bool { return a.Zone() != "" || a.Is4In6() || len(got) > 1 && a.IsUnspecified() }
		if len(got) > 2 || len(got) == 2 && got[0].Is4() == got[1].Is4() || slices.ContainsFunc(got, odd) {
			t.Fatalf("%q is read as %v", text, got)
		}
		if again, err := parseNodeIP(joinAddresses(got)); err != nil || !slices.Equal(again, got) {
			t.Fatalf("%v came back as %v, %v", got, again, err)
		}
	})
}
