package output

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/kubeconfigfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/kubelet"
	"github.com/spirelet/spirelet/internal/node/output/safedir"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

const seeStatus = "see the rest of `spirelet status`"

// content is the whole of an output at one moment.
type content struct {
	files []safedir.File
	// notAfter is when its first certificate expires, or zero if it has only CAs.
	notAfter time.Time
	// digest changes exactly when the output's program needs a reload.
	digest string
	// warning is a fault that does not keep the content from being written.
	warning error
}

func (c content) expired() bool { return !c.notAfter.IsZero() && !time.Now().Before(c.notAfter) }

// render returns every item of the output, or an error and none.
func render(output config.Output, installed sink.Installed, s *sources) (content, error) {
	var c content
	var watched []safedir.File
	s.stale = nil
	for _, item := range output.Items {
		var credential *workload.Credential
		var err error
		if item.Identity != "" {
			if credential, err = grantedCredential(installed, item.Identity); err != nil {
				return content{}, err
			}
			if end := credential.Leaf().NotAfter; c.notAfter.IsZero() || end.Before(c.notAfter) {
				c.notAfter = end
			}
		}
		ca, err := s.authorities(item.CA, installed)
		if err != nil {
			return content{}, err
		}
		file := safedir.File{Name: item.Name}
		switch item.Content {
		case config.PEM:
			file.Data = credential.PEM()
		case config.Certificate:
			file.Data, _ = splitPEM(credential)
		case config.Key:
			_, file.Data = splitPEM(credential)
		case config.CAFile:
			file.Data = ca
		case config.Kubeconfig:
			file.Data, err = renderKubeconfig(output, item, installed.State, credential, ca)
			c.warning = cmp.Or(c.warning, kubelet.CheckModeFor(item.Identity, item.CredentialMode, installed.State))
		case config.Copy:
			file.Data, err = s.readCopy(item.Source)
		}
		if err != nil {
			return content{}, err
		}
		c.files = append(c.files, file)
		if output.Reload != nil && output.Reload.OnlyCA {
			file.Data = ca
			if item.Content == config.Kubeconfig { // clients read the server, too, only at their start
				file.Data = append([]byte(cmp.Or(item.Server, installed.State.APIServer)), ca...)
			}
		}
		watched = append(watched, file)
	}
	c.digest, c.warning = digest(output.Target(), watched), cmp.Or(s.stale, c.warning)
	return c, nil
}

func splitPEM(credential *workload.Credential) (chain, key []byte) {
	chain = certset.Set(credential.Chain()).PEM()
	return chain, bytes.TrimPrefix(credential.PEM(), chain)
}

func digest(target string, files []safedir.File) string {
	sum := sha256.New()
	fmt.Fprintf(sum, "%q", target)
	for _, file := range files {
		fmt.Fprintf(sum, "%q%x", file.Name, sha256.Sum256(file.Data))
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}

// grantedCredential returns the credential of an identity that the node is granted now.
func grantedCredential(installed sink.Installed, role identity.Role) (*workload.Credential, error) {
	if err := checkGranted(installed.State, role); err != nil {
		return nil, err
	}
	if installed.Credentials[role] == nil {
		return nil, hint.Wrap(fmt.Errorf("there is no %s certificate yet", role), seeStatus)
	}
	return installed.Credentials[role], nil
}

func checkGranted(granted state.State, role identity.Role) error {
	switch {
	case granted.Has(role):
		return nil
	case granted.Lifetime(role) > 0:
		return hint.Wrap(fmt.Errorf("the identity %s goes to a program that calls the Workload API itself", role),
			"take its selectors out of the server's policy, or use another identity")
	}
	return hint.Wrap(fmt.Errorf("the identity %s is not granted to this node, which has %v", role, append(granted.Needed(), granted.Named()...)),
		"fix the name in %s, or grant the identity in the server's policy and run `spirelet-server policy apply`; the agent looks for new grants every %s", layout.ConfigFile, granted.PollInterval())
}

func renderKubeconfig(output config.Output, item config.Item, granted state.State, credential *workload.Credential, ca []byte) ([]byte, error) {
	c := kubeconfigfile.Config{Server: cmp.Or(item.Server, granted.APIServer), CA: ca}
	if item.CredentialMode == config.ModeEmbedded {
		c.Certificate, c.Key = splitPEM(credential)
		return c.Marshal(), nil
	}
	c.CredentialFile = filepath.Join(output.Folder, item.Name+config.CredentialSuffix)
	if item.CredentialMode == config.ModeFile {
		return c.Marshal(), nil
	}
	var err error
	c.Command, err = plugin(output, item)
	return c.Marshal(), err
}

// plugin returns the path by which the kubeconfig's reader can run spirelet.
func plugin(output config.Output, item config.Item) (string, error) {
	if item.Command != "" {
		return item.Command, nil
	}
	if rootOnly := (output.Owner == "" || output.Owner == "root" || output.Owner == "0") && output.Group == ""; rootOnly {
		return layout.BinaryLink, nil
	}
	return os.Executable() // the link is in a folder that only root may enter
}
