package policy

import (
	"strings"
	"testing"
)

func TestAMistakeInEKCertificatesNeverTurnsTheCheckOff(t *testing.T) {
	for section, want := range map[string]string{
		"":                          `"trustedCAs" is missing`,
		"{except: [a]}":             `"trustedCAs" is missing`,
		"{trustedCA: /cas}":         `"trustedCAs"`,
		"{trustedCAs: }":            "trustedCAs",
		`{trustedCAs: ""}`:          "trustedCAs",
		"{trustedCAs: relative/to}": "trustedCAs",
	} {
		_, err := Parse("policy.yaml", []byte("version: 1\ncluster: {apiServer: 'https://cp'}\nekCertificates: "+section+"\n"))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", section, err, want)
		}
	}
}
