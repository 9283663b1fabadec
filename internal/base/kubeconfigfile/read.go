package kubeconfigfile

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"

	"go.yaml.in/yaml/v3"
)

// Context is the current context of a kubeconfig that anyone may have written.
type Context struct {
	Server               string
	CA, Cert, Key, Token Part
	// Command and Args are those of the exec plugin.
	Command string
	Args    []string
}

// Part is a value that a kubeconfig embeds, or names a file for, or lacks.
type Part struct {
	Data []byte
	File string
}

// Load returns the value, which is nil if the kubeconfig lacks it.
func (p Part) Load() ([]byte, error) {
	if p.File == "" {
		return p.Data, nil
	}
	return os.ReadFile(p.File)
}

// PluginFile returns the credential file of a kubeconfig that runs `spirelet credential`, or "".
func (c Context) PluginFile() string {
	if len(c.Args) == 2 && c.Args[0] == pluginVerb {
		return c.Args[1]
	}
	return ""
}

// Read returns the current context of the kubeconfig at path.
func Read(path string) (Context, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Context{}, err
	}
	return Parse(path, data)
}

// Parse is Read for content that is at hand. Relative names start from path's folder.
func Parse(path string, data []byte) (Context, error) {
	var file document
	err := yaml.Unmarshal(data, &file)
	current := named(file.Contexts, file.CurrentContext).Context
	cluster, user := named(file.Clusters, current.Cluster).Cluster, named(file.Users, current.User).User
	part := func(embedded, name string) (p Part) {
		switch {
		case embedded != "" && err == nil:
			p.Data, err = base64.StdEncoding.DecodeString(embedded)
		case name != "" && !filepath.IsAbs(name):
			p.File = filepath.Join(filepath.Dir(path), name)
		default:
			p.File = name
		}
		return p
	}
	c := Context{
		Server: cluster.Server, Command: user.Exec.Command, Args: user.Exec.Args,
		CA: part(cluster.CAData, cluster.CAFile), Cert: part(user.CertData, user.CertFile), Key: part(user.KeyData, user.KeyFile),
		Token: part("", user.TokenFile),
	}
	if err != nil {
		return Context{}, fmt.Errorf("%s: %w", path, err)
	}
	if c.Server == "" {
		return Context{}, fmt.Errorf("%s names no API server", path)
	}
	c.Token.Data = []byte(user.Token)
	return c, nil
}

func named(entries []entry, name string) entry {
	for _, e := range entries {
		if e.Name == name {
			return e
		}
	}
	return entry{}
}
