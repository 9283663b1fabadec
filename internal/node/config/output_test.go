package config

import (
	"fmt"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"
)

func loadOutputs(t *testing.T, text string) []Output {
	t.Helper()
	c, err := Load(write(t, joined+"outputs:\n"+text))
	if err != nil {
		t.Fatal(err)
	}
	return c.Outputs
}

func TestOutputsHaveTheirDefaults(t *testing.T) {
	got := loadOutputs(t, `
  app: {files: {folder: /srv/app/}, owner: app, group: 12, mode: 0640, reload: {unit: app, signal: sighup}}
  proxy: {identity: kube-proxy, kubeconfig: /srv/k/config}
  kept:
    secret: {namespace: n, name: s, cluster: /etc/other.conf, set: [{identity: a, kubeconfig: a.conf}, {pem: b, ca: cluster, caFile: c}], copy: {d: /srv/d}}
`)
	want := []Output{
		{
			Name: "app", Folder: "/srv/app", Linked: true, Owner: "app", Group: "12", Mode: 0o640,
			Reload: &Reload{Unit: "app.service", Signal: syscall.SIGHUP, Timeout: 30 * time.Second},
			Items: []Item{
				{Name: "tls.crt", Content: Certificate, Identity: "app"}, {Name: "tls.key", Content: Key, Identity: "app"},
				{Name: "ca.crt", Content: CAFile, CA: []string{SPIRERoots}},
			},
		},
		{Name: "proxy", Folder: "/srv/k", Mode: 0o600, Items: []Item{
			{Name: "config.pem", Content: PEM, Identity: "kube-proxy"},
			{Name: "config", Content: Kubeconfig, Identity: "kube-proxy", CA: []string{ClusterCA}, CredentialMode: ModeExec},
		}},
		{Name: "kept", Mode: 0o600, Secret: &Secret{Namespace: "n", Name: "s", Cluster: "/etc/other.conf"}, Items: []Item{
			{Name: "a.conf", Content: Kubeconfig, Identity: "a", CA: []string{ClusterCA}, CredentialMode: ModeEmbedded},
			{Name: "b", Content: PEM, Identity: "kept"}, {Name: "c", Content: CAFile, CA: []string{ClusterCA}}, {Name: "d", Content: Copy, Source: "/srv/d"},
		}},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestAMistakeInAnOutputNamesItAndSparesTheOthers(t *testing.T) {
	const secret = "secret: {namespace: n, name: s"
	for settings, want := range map[string]string{
		"":                                       "it needs one of pem, files",
		"pem: /srv/a, onwer: x":                  `unknown key "onwer": did you mean "owner"?`,
		"pem: /srv/a, caFile: /srv/b":            "it has both pem and caFile",
		"pem: /srv/a, server: 'https://a'":       "server: it means nothing for an output of the kind pem",
		"pem: a":                                 `pem: "a" is not an absolute path`,
		"pem: /srv/a/":                           "is a folder",
		"pem: /srv/.a":                           "begins with a dot",
		`pem: "/srv/a\nExecStart=x/b"`:           "printable characters",
		"pem: /srv/../etc/spirelet/config.yaml":  `has a ".." in it`,
		"pem: /etc/kubernetes//kubelet.conf":     "/etc/kubernetes/kubelet.conf is reserved: no output may replace it",
		"pem: /etc/kubernetes/pki/ca.key":        "is reserved: no output may replace it",
		"pem: /var/lib/spirelet/state.json":      "no output may write in /var/lib/spirelet",
		"files: {folder: /etc/kubernetes/pki}":   "ca.crt is reserved: no output may replace it",
		"pem: /etc/a.pem":                        "all of /etc",
		"pem: /srv/a, mode: 644":                 "every user read a private key",
		"pem: /srv/a, mode: 0660":                "nobody else writes",
		"pem: /srv/a, identity: A":               "not the name of an identity",
		"files: {folder: /srv/a, key: tls.crt}":  "it has tls.crt twice",
		"files: {folder: /srv/a, key: ../b}":     "is not a name",
		"caFile: /srv/a, ca: [spire, /srv/a]":    "which it writes",
		"caFile: /srv/a, ca: [roots]":            "is not spire, cluster or an absolute path",
		"kubeconfig: /srv/a, server: 'http://a'": "is not a URL",

		"kubeconfig: /srv/a, identity: kubelet-serving":    "not a client certificate",
		"pem: /srv/a, reload: {}":                          "exactly one of unit, process and command",
		"pem: /srv/a, reload: {process: x}":                "needs a signal",
		"pem: /srv/a, reload: {unit: x, signal: WAKE}":     "is not a signal",
		"pem: /srv/a, reload: {unit: spirelet}":            "for ever",
		"pem: /srv/a, reload: {unit: x, timeout: 1h}":      "at most 10m",
		"pem: /srv/a, reload: {unit: x, when: ca}":         "holds no CA",
		"pem: /srv/a, reload: {command: /bin/nginx -s up}": "no shell runs it",

		"files: {folder: /srv/a, key: " + strings.Repeat("k", 201) + "}": "is not a name",
		"pem: /srv/a, owner: " + strings.Repeat("o", 65):                 "neither a name nor a number",
		"pem: /srv/a, reload: {unit: " + strings.Repeat("u", 242) + "}":  "not the name of a service",

		secret + "}":                                "either writer",
		secret + ", writer: w}, owner: x":           "owner: it means nothing",
		secret + "/../x, writer: w}":                "is not a name in Kubernetes",
		secret + ", writer: w, set: [{cert: a}]}":   "cert and key go together",
		secret + ", writer: w, set: [{ca: spire}]}": "needs a key of the Secret",
	} {
		outputs := loadOutputs(t, "  bad: {"+settings+"}\n  good: {pem: /srv/good/a}\n")
		if err := outputs[0].Err; err == nil || !strings.Contains(err.Error(), "config.yaml:4: output bad: ") || !strings.Contains(err.Error(), want) || outputs[1].Err != nil {
			t.Errorf("%s: got %v and %v, want %q", settings, err, outputs[1].Err, want)
		}
	}
}

func TestNeitherOfTwoOutputsIsWrittenIfTheyShareATarget(t *testing.T) {
	for _, pair := range [][2]string{
		{"pem: /srv/a/b", "pem: /srv/a//b"},
		{"pem: /srv/a/b.pem", "kubeconfig: /srv/a/b"},
		{"pem: /srv/a/b", "files: {folder: /srv/a/b}"},
		{"secret: {namespace: n, name: s, writer: w}", "secret: {namespace: n, name: s, writer: v, set: [{pem: tls.key}]}"},
	} {
		outputs := loadOutputs(t, fmt.Sprintf("  one: {%s}\n  two: {%s}\n", pair[0], pair[1]))
		if !strings.Contains(fmt.Sprint(outputs[0].Err), "output one: output two writes") || !strings.Contains(fmt.Sprint(outputs[1].Err), "output two: output one writes") {
			t.Errorf("%q: got %v and %v", pair, outputs[0].Err, outputs[1].Err)
		}
	}
}

func TestABrokenOutputsSectionStillLoads(t *testing.T) {
	var many strings.Builder
	for i := range maxOutputs + 1 {
		fmt.Fprintf(&many, "  o%d: {pem: /srv/a/%[1]d}\n", i)
	}
	for text, want := range map[string]string{
		"  - name: a\n":                          `expected "key: value" lines`,
		"  a: {pem: /srv/a}\n  a: {pem: /srv/b}": "given twice",
		"  A b: {pem: /srv/a}":                   "its name must be",
		many.String():                            "at most 64",
	} {
		if err := (Config{Outputs: loadOutputs(t, text)}).OutputErrors(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestANameGivenTwiceSparesTheOutputsAfterIt(t *testing.T) {
	outputs := loadOutputs(t, "  a: {pem: /srv/a/1}\n  a: {pem: /srv/a/2}\n  b: {pem: /srv/a/3}\n")
	if len(outputs) != 3 || outputs[0].Target() != "/srv/a/1" || outputs[1].Name != "b" || outputs[1].Err != nil || outputs[2].Err == nil {
		t.Errorf("got %+v", outputs)
	}
}
