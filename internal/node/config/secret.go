package config

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const maxSecretKeys = 64

// Secret is where in Kubernetes an output goes. It has one of Writer and Cluster.
type Secret struct {
	Namespace, Name string
	// Writer is the identity that writes to this node's own cluster.
	Writer identity.Role
	// Cluster is the path of a kubeconfig for any cluster.
	Cluster string
}

func (o *Output) readSecret(v yamlfile.Value, base Item) error {
	var s Secret
	o.Secret, base.CredentialMode = &s, ModeEmbedded
	err := v.Read(yamlfile.Fields{
		"namespace": yamlfile.Scalar(&s.Namespace, parseObjectName),
		"name":      yamlfile.Scalar(&s.Name, parseObjectName),
		"writer":    yamlfile.Scalar(&s.Writer, identity.ParseNamed),
		"cluster":   yamlfile.Scalar(&s.Cluster, parseFilePath),
		"set": func(set yamlfile.Value) error {
			return set.Each(func(member yamlfile.Value) error { return o.readMember(member, base) })
		},
		"copy": func(copies yamlfile.Value) error { return copies.Pairs(o.readCopy) },
	}, "namespace", "name")
	if err != nil {
		return err
	}
	if v.Get("set").Len() == 0 {
		o.Items = append(o.Items, base.as(Certificate, TLSCert), base.as(Key, TLSKey), base.as(CAFile, tlsCA))
	}
	switch {
	case (s.Writer == "") == (s.Cluster == ""):
		return v.Errorf("it needs either writer, an identity of this node, or cluster, the path of a kubeconfig")
	case len(o.Items) > maxSecretKeys:
		return v.Errorf("it has %d keys, and may have %d", len(o.Items), maxSecretKeys)
	}
	return nil
}

// readMember reads one credential of a set. Settings that it lacks come from the output.
func (o *Output) readMember(v yamlfile.Value, base Item) error {
	contents := []Content{PEM, Certificate, Key, CAFile, Kubeconfig}
	names := make([]string, len(contents))
	var ca []string
	fields := yamlfile.Fields{
		"identity": yamlfile.Scalar(&base.Identity, parseIdentity),
		"ca":       yamlfile.List(&ca, parseCASource),
		"server":   yamlfile.Scalar(&base.Server, parseAPIServer),
	}
	for i, content := range contents {
		fields[string(content)] = yamlfile.Scalar(&names[i], parseItemName)
	}
	if err := v.Read(fields); err != nil {
		return err
	}
	if slices.Max(names) == "" {
		return errors.New("each credential needs a key of the Secret under pem, cert and key, caFile or kubeconfig")
	}
	if v.Get(string(Certificate)).IsNull() != v.Get(string(Key)).IsNull() {
		return errors.New("cert and key go together")
	}
	if ca != nil {
		base.CA = ca
	}
	for i, name := range names {
		if name != "" {
			o.Items = append(o.Items, base.as(contents[i], name))
		}
	}
	return nil
}

func (o *Output) readCopy(key, value yamlfile.Value) error {
	item := Item{Content: Copy}
	if err := yamlfile.Scalar(&item.Name, parseItemName)(key); err != nil {
		return err
	}
	err := yamlfile.Scalar(&item.Source, parseFilePath)(value)
	o.Items = append(o.Items, item)
	return err
}

// parseObjectName keeps a name from changing the request's path.
func parseObjectName(s string) (string, error) {
	if identity.CheckName(s) != nil {
		return "", fmt.Errorf("%.80q is not a name in Kubernetes: use lower-case letters, digits, '-' and '.'", s)
	}
	return s, nil
}
