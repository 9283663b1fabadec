package doctor

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/protocol/lifetime"
)

// earliestWarning is how long before its expiry a long-lived certificate is reported.
const earliestWarning = 30 * 24 * time.Hour

func checkManifests(_ context.Context, n *node) (string, error) {
	files, err := controlplane.PodFiles(n.root)
	var faults findings
	if err != nil {
		faults = append(faults, err)
	} else if len(files) == 0 {
		return "", skipped(errors.New("no static pod names a credential file"))
	}
	settings, _ := n.settings() // checkConfig reports a bad file
	set := newCredentialSet(settings.Outputs, files)
	var others []string
	for _, file := range files {
		certificates, err := inspect(n.root, file)
		for _, fault := range []error{err, judgeExpiry(certificates, time.Now()), set.judge(file, certificates)} {
			if fault != nil {
				faults = append(faults, fmt.Errorf("%s, %s: %s %w", file.Manifest, file.Flag, file.Path, fault))
			}
		}
		if file.HostPath != "" && file.Kind != controlplane.PluginFile && !set.renews(file) && !slices.Contains(others, file.HostPath) {
			others = append(others, file.HostPath)
		}
	}
	seen := "every credential file of the static pods is in place"
	if len(others) > 0 {
		seen += "; spirelet does not renew " + strings.Join(others, ", ")
	}
	return seen, faults.orNil()
}

// inspect returns the certificates in a file on the host, or why a pod cannot use it.
func inspect(root layout.Root, file controlplane.PodFile) (certset.Set, error) {
	switch {
	case file.Secret != "":
		return nil, nil
	case file.HostPath == "":
		return nil, hint.Wrap(warning(errors.New("is in no volume of the host or a Secret")),
			"unless the image has it, add its folder to the component's extraVolumes in the kubeadm configuration")
	}
	path := root.Path(file.HostPath)
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, errors.New("is missing")
	case err != nil:
		return nil, fmt.Errorf("cannot be read: %w", err)
	case !info.Mode().IsRegular() || info.Size() == 0: // the kubelet makes these for a missing hostPath
		return nil, errors.New("is empty, or not a file")
	case file.Kind == controlplane.PluginFile || file.Kind == controlplane.TokenFile:
		return nil, nil
	}
	text, err := yamlfile.ReadBytes(path)
	if err == nil && file.Kind == controlplane.KubeconfigFile {
		var current kubeconfigfile.Context
		current, err = kubeconfigfile.Parse(file.Path, text)
		if text = current.Cert.Data; len(text) == 0 {
			text = current.CA.Data
		}
	}
	var certificates certset.Set
	if err == nil && bytes.Contains(text, []byte("CERTIFICATE-----")) {
		certificates, err = certset.Parse(text)
	} else if err == nil && len(text) > 0 && !bytes.Contains(text, []byte("KEY-----")) {
		err = errors.New("it holds neither a certificate nor a key")
	}
	if err != nil {
		return nil, fmt.Errorf("cannot be used: %w", err)
	}
	return certificates, nil
}

// judgeExpiry goes by the leaf, or by the last to expire of some CAs.
func judgeExpiry(certificates certset.Set, now time.Time) error {
	if len(certificates) == 0 {
		return nil
	}
	cert := certificates[0]
	if cert.IsCA {
		cert = slices.MaxFunc(certificates, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
	}
	switch left := cert.NotAfter.Sub(now).Round(time.Second); {
	case left <= 0:
		return fmt.Errorf("expired %s ago", -left)
	case left < min(lifetime.Critical(cert.NotAfter.Sub(cert.NotBefore)), earliestWarning):
		return warning(fmt.Errorf("is expiring, in %s", left))
	}
	return nil
}
