package doctor

import (
	"crypto/x509"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/testkit/svidtest"
)

const podWithFiles = `
spec:
  containers:
  - command: [kube-scheduler, --kubeconfig, /in/config, --cert-dir=/in/none]
    args: [--tls-cert-file=/in/old.crt, --etcd-certfile=/in/late.crt, --etcd-keyfile=/in/junk.key, --client-ca-file=/in/ca.crt, --proxy-client-cert-file=/alone.pem]
    volumeMounts: [{name: folder, mountPath: /in}, {name: alone, mountPath: /alone.pem}]
  volumes: [{name: folder, hostPath: {path: /srv/pod}}, {name: alone, hostPath: {path: /srv/app/app.pem}}]
`

const podWithSecrets = `
spec:
  containers:
  - command: [kube-apiserver, --tls-cert-file=/pki/apiserver.crt, --etcd-certfile=/pki/apiserver-etcd-client.crt, --client-ca-file=/more/ca.crt]
    volumeMounts: [{name: pki, mountPath: /pki}, {name: more, mountPath: /more}]
  volumes:
  - {name: pki, secret: {secretName: certs}}
  - {name: more, projected: {sources: [{secret: {name: certs, items: [{key: trust, path: ca.crt}]}}]}}
`

func wantManifestFindings(t *testing.T, files map[string]string, want ...string) {
	t.Helper()
	root := layout.Root(t.TempDir())
	for path, text := range files {
		if err := os.MkdirAll(filepath.Dir(root.Path(path)), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(root.Path(path), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var got []string
	for _, result := range (check{remedy: "fix it"}).results(checkManifests(t.Context(), newNode(t.Context(), root))) {
		got = append(got, string(result.Verdict)+" "+result.Message)
	}
	if !slices.EqualFunc(got, want, strings.HasPrefix) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestEveryBadFileOfAStaticPodIsListed(t *testing.T) {
	ca := svidtest.NewCA(t)
	endingIn := func(left time.Duration) string {
		return string(ca.Node("cp", "app", left, func(c *x509.Certificate) { c.NotBefore = time.Now().AddDate(-1, 0, 0) }).PEM())
	}
	wantManifestFindings(t, map[string]string{
		layout.ManifestDir + "/pod.yaml":  podWithFiles,
		layout.ManifestDir + "/.pod.swp":  "[",
		layout.ManifestDir + "/torn.yaml": "[",
		layout.ConfigFile:                 "outputs: {app: {pem: /srv/app/app.pem}}",
		"/srv/pod/config":                 string(kubeconfigfile.Config{Server: "https://cp", CAFile: "ca.crt", CredentialFile: "/in/gone.pem", Command: layout.BinaryLink}.Marshal()),
		"/srv/pod/ca.crt":                 ca.PEM(),
		"/srv/pod/old.crt":                endingIn(-time.Hour),
		"/srv/pod/late.crt":               endingIn(29 * 24 * time.Hour),
		"/srv/pod/junk.key":               "junk",
		"/srv/app/app.pem":                endingIn(31 * 24 * time.Hour),
	},
		"failed /", // the torn manifest
		"failed pod.yaml, --kubeconfig: /in/gone.pem is missing",
		"warning pod.yaml, --kubeconfig: "+layout.BinaryLink+" is in no volume",
		"failed pod.yaml, --tls-cert-file: /in/old.crt expired 1h",
		"warning pod.yaml, --etcd-certfile: /in/late.crt is expiring",
		"failed pod.yaml, --etcd-keyfile: /in/junk.key cannot be used",
		"failed pod.yaml, --proxy-client-cert-file: /alone.pem is mounted by itself")
}

func TestAKeyThatAPodMountsAndTheSetLacksIsListed(t *testing.T) {
	wantManifestFindings(t, map[string]string{
		layout.ManifestDir + "/pod.yaml": podWithSecrets,
		layout.ConfigFile:                "outputs: {app: {secret: {namespace: kube-system, name: certs, writer: app, set: [{cert: apiserver.crt, key: apiserver.key, caFile: trust}]}}}",
	}, "failed pod.yaml, --etcd-certfile: /pki/apiserver-etcd-client.crt is in no Secret output")
}

func TestAHostWithoutStaticPodsIsSkipped(t *testing.T) {
	wantManifestFindings(t, nil, "skipped no static pod")
}
