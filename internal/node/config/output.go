package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const (
	maxOutputs    = 64
	maxPathLength = 1024
)

// Output sends a credential to a program other than the kubelet.
type Output struct {
	Name string
	// Err is a mistake in this output's settings. Such an output is reported and
	// never written, and the rest of the file still counts.
	Err error

	// Items are written together: into Folder, or else into Secret.
	Items  []Item
	Folder string
	Secret *Secret
	// Linked makes the files links into one folder that is replaced as a whole.
	Linked bool
	// Owner and Group are names or numbers, or empty for the daemon's own.
	Owner, Group string
	Mode         fs.FileMode
	Reload       *Reload
}

// Item is one file, or one key of a Secret.
type Item struct {
	Name     string
	Content  Content
	Identity identity.Role
	// CA holds SPIRERoots, ClusterCA and paths, for a CAFile or a Kubeconfig.
	CA []string
	// Server, CredentialMode and Command are a Kubeconfig's. The first and the
	// last are empty unless the file sets them.
	Server         string
	CredentialMode CredentialMode
	Command        string
	// Source is the file that a Copy holds.
	Source string
}

// Content is what an item holds.
type Content string

// The contents of items.
const (
	PEM         Content = "pem"
	Certificate Content = "cert"
	Key         Content = "key"
	CAFile      Content = "caFile"
	Kubeconfig  Content = "kubeconfig"
	Copy        Content = "copy"
)

// The sources of CA certificates that are not files.
const (
	SPIRERoots = "spire"
	ClusterCA  = "cluster"
)

// ModeEmbedded puts the credential into the kubeconfig itself. Only outputs have it.
const ModeEmbedded CredentialMode = "embedded"

// CredentialSuffix follows a kubeconfig's name in that of the PEM file beside it.
const CredentialSuffix = ".pem"

// The names in a Secret of type kubernetes.io/tls, and the defaults in a folder.
const (
	TLSCert = "tls.crt"
	TLSKey  = "tls.key"
	tlsCA   = "ca.crt"
)

// Paths returns the files that the output writes.
func (o Output) Paths() []string {
	if o.Folder == "" {
		return nil
	}
	var paths []string
	for _, item := range o.Items {
		paths = append(paths, filepath.Join(o.Folder, item.Name))
	}
	return paths
}

// Identities returns the identities that the output carries, in order.
func (o Output) Identities() []identity.Role {
	var roles []identity.Role
	for _, item := range o.Items {
		if item.Identity != "" {
			roles = append(roles, item.Identity)
		}
	}
	slices.Sort(roles)
	return slices.Compact(roles)
}

// Target says for a person where the output goes.
func (o Output) Target() string {
	switch paths := o.Paths(); {
	case o.Secret != nil:
		return "Secret " + o.Secret.Namespace + "/" + o.Secret.Name
	case o.Linked || len(paths) == 0:
		return o.Folder
	default:
		return paths[len(paths)-1]
	}
}

// OutputErrors joins the mistakes in the outputs.
func (c Config) OutputErrors() (err error) {
	for _, output := range c.Outputs {
		err = errors.Join(err, output.Err)
	}
	return err
}

// readOutputs never fails: no mistake in this section may keep the daemon from
// the kubelet's certificates.
func readOutputs(dst *[]Output) yamlfile.Reader {
	return func(section yamlfile.Value) error {
		var outputs []Output
		var keys []yamlfile.Value
		err := section.AllPairs(func(key, value yamlfile.Value) error {
			if len(outputs) == maxOutputs {
				return fmt.Errorf("there may be at most %d", maxOutputs)
			}
			name, _ := key.Text() // Pairs has read it
			output, err := readOutput(name, value)
			if err != nil {
				output = Output{Name: name, Err: outputError(name, key, err)}
			}
			outputs, keys = append(outputs, output), append(keys, key)
			return nil
		})
		for i, conflict := range conflicts(outputs) {
			if conflict != nil {
				outputs[i].Err = outputError(outputs[i].Name, keys[i], conflict)
			}
		}
		if err != nil {
			// The name is one that no output can have.
			outputs = append(outputs, Output{Name: "*", Err: err})
		}
		*dst = outputs
		return nil
	}
}

// outputError names the output in err, and keeps the line that err has.
func outputError(name string, key yamlfile.Value, err error) error {
	placed, _ := errors.AsType[*yamlfile.Error](key.Wrap(err))
	if own, ok := errors.AsType[*yamlfile.Error](err); ok {
		err = own.Err
		if keyed, ok := errors.AsType[yamlfile.KeyError](err); ok && keyed.Key == name { // do not name it twice
			err = keyed.Err
		}
	}
	return &yamlfile.Error{File: placed.File, Line: placed.Line, Err: fmt.Errorf("output %.64s: %w", name, err)}
}

var outputName = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]*[a-z0-9])?$`)

// settingsOf lists the kinds of output, each with the keys that mean something for it.
var settingsOf = map[string][]string{
	"pem":        {"identity", "owner", "group", "mode"},
	"files":      {"identity", "owner", "group", "mode", "ca"},
	"caFile":     {"owner", "group", "mode", "ca"},
	"kubeconfig": {"identity", "owner", "group", "mode", "ca", "server", "credentialMode", "command"},
	"secret":     {"identity", "ca", "server"},
}

func readOutput(name string, v yamlfile.Value) (Output, error) {
	if len(name) > 63 || !outputName.MatchString(name) {
		return Output{}, errors.New("its name must be up to 63 lower-case letters, digits and '-', and begin and end with a letter or digit")
	}
	o := Output{Name: name}
	base := Item{Identity: identity.Role(name), CredentialMode: ModeExec}
	var path string
	err := v.Read(yamlfile.Fields{
		"identity":       yamlfile.Scalar(&base.Identity, parseIdentity),
		"pem":            yamlfile.Scalar(&path, parseFilePath),
		"caFile":         yamlfile.Scalar(&path, parseFilePath),
		"kubeconfig":     yamlfile.Scalar(&path, parseFilePath),
		"files":          yamlfile.Skip,
		"secret":         yamlfile.Skip,
		"ca":             yamlfile.List(&base.CA, parseCASource),
		"server":         yamlfile.Scalar(&base.Server, parseAPIServer),
		"credentialMode": yamlfile.Scalar(&base.CredentialMode, yamlfile.OneOf(ModeExec, ModeFile, ModeEmbedded)),
		"command":        yamlfile.Scalar(&base.Command, parseFilePath),
		"owner":          yamlfile.Scalar(&o.Owner, parseAccount),
		"group":          yamlfile.Scalar(&o.Group, parseAccount),
		"mode":           yamlfile.Scalar(&o.Mode, parseMode),
		"reload":         readReload(&o.Reload),
	})
	if err != nil {
		return Output{}, err
	}
	kind, err := kindOf(v)
	if err != nil {
		return Output{}, err
	}
	file, mode := filepath.Base(path), fs.FileMode(0o600)
	if path != "" {
		o.Folder = filepath.Dir(path)
	}
	switch kind {
	case "pem":
		o.Items = []Item{base.as(PEM, file)}
	case "caFile":
		o.Items, mode = []Item{base.as(CAFile, file)}, 0o644
	case "kubeconfig":
		if base.CredentialMode != ModeEmbedded {
			o.Items = []Item{base.as(PEM, file+CredentialSuffix)}
		}
		o.Items = append(o.Items, base.as(Kubeconfig, file))
	case "files":
		err = o.readFiles(v.Get(kind), base)
	case "secret":
		err = o.readSecret(v.Get(kind), base)
	}
	o.Mode = cmp.Or(o.Mode, mode)
	if err != nil {
		return Output{}, err
	}
	return o, o.check()
}

// kindOf returns the one kind that an output names, and refuses keys that this kind would ignore.
func kindOf(v yamlfile.Value) (kind string, err error) {
	var others []string
	err = v.Pairs(func(key, value yamlfile.Value) error {
		switch name, _ := key.Text(); {
		case settingsOf[name] != nil && kind != "":
			return fmt.Errorf("it has both %s and %s: make two outputs of it", kind, name)
		case settingsOf[name] != nil && !value.IsNull():
			kind = name
		case name != "reload":
			others = append(others, name)
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	if kind == "" {
		return "", errors.New("it needs one of pem, files, caFile, kubeconfig and secret")
	}
	for _, name := range others {
		if !slices.Contains(settingsOf[kind], name) {
			return "", v.Get(name).Errorf("it means nothing for an output of the kind %s", kind)
		}
	}
	return kind, nil
}

func (o *Output) readFiles(v yamlfile.Value, base Item) error {
	cert, key, ca := TLSCert, TLSKey, tlsCA
	err := v.Read(yamlfile.Fields{
		"folder": yamlfile.Scalar(&o.Folder, parsePath),
		"cert":   yamlfile.Scalar(&cert, parseItemName),
		"key":    yamlfile.Scalar(&key, parseItemName),
		"caFile": yamlfile.Scalar(&ca, parseItemName),
	}, "folder")
	o.Items, o.Linked = []Item{base.as(Certificate, cert), base.as(Key, key), base.as(CAFile, ca)}, true
	return err
}

// as returns an item with those of base's settings that its content uses.
func (base Item) as(content Content, name string) Item {
	item := Item{Name: name, Content: content, Identity: base.Identity}
	defaultCA := SPIRERoots
	switch content {
	case CAFile:
		item.Identity = ""
	case Kubeconfig:
		item.Server, item.CredentialMode, item.Command, defaultCA = base.Server, base.CredentialMode, base.Command, ClusterCA
	default:
		return item
	}
	if item.CA = base.CA; len(item.CA) == 0 {
		item.CA = []string{defaultCA}
	}
	return item
}

func parseIdentity(s string) (identity.Role, error) {
	if role := identity.Role(s); role.IsBuiltIn() {
		return role, nil
	}
	return identity.ParseNamed(s)
}

// parsePath accepts only what is safe to put in a unit file, a log or a table.
func parsePath(s string) (string, error) {
	if len(s) > maxPathLength || strings.ContainsFunc(s, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return "", fmt.Errorf("%.80q is not a path of up to %d printable characters", s, maxPathLength)
	}
	if slices.Contains(strings.Split(s, "/"), "..") {
		return "", fmt.Errorf("%q has a \"..\" in it", s)
	}
	path, err := yamlfile.ParsePath(s)
	return filepath.Clean(path), err
}

func parseFilePath(s string) (string, error) {
	if strings.HasSuffix(s, "/") || strings.HasSuffix(s, "/.") {
		return "", fmt.Errorf("%.80q is a folder, and a file is needed", s)
	}
	return parsePath(s)
}

// itemName is what Kubernetes allows for a key of a Secret, less the names
// with a leading dot, which our temporary files and links have.
var itemName = regexp.MustCompile(`^[-\w][-.\w]*$`)

func parseItemName(s string) (string, error) {
	if len(s) > 200 || !itemName.MatchString(s) {
		return "", fmt.Errorf("%.80q is not a name such as tls.crt: use letters, digits, '-', '_' and '.', and no '.' first", s)
	}
	return s, nil
}

func parseCASource(s string) (string, error) {
	if s == SPIRERoots || s == ClusterCA {
		return s, nil
	}
	if !filepath.IsAbs(s) {
		return "", fmt.Errorf("%.80q is not %s, %s or an absolute path", s, SPIRERoots, ClusterCA)
	}
	return parseFilePath(s)
}

func parseAPIServer(s string) (string, error) {
	if u, err := url.Parse(s); err != nil || u.Scheme != "https" || u.Hostname() == "" {
		return "", fmt.Errorf("%.80q is not a URL such as https://127.0.0.1:6443", s)
	}
	return s, nil
}

var accountName = regexp.MustCompile(`^\w[-.\w]*$`)

func parseAccount(s string) (string, error) {
	if len(s) > 64 || !accountName.MatchString(s) {
		return "", fmt.Errorf("%.80q is neither a name nor a number", s)
	}
	return s, nil
}

func parseMode(s string) (fs.FileMode, error) {
	mode, err := strconv.ParseUint(strings.TrimPrefix(s, "0o"), 8, 32)
	if err != nil || mode&^0o644 != 0 || mode&0o400 == 0 {
		return 0, fmt.Errorf("%.80q is not an octal mode such as \"0640\", by which the owner reads, nobody else writes and nobody executes", s)
	}
	return fs.FileMode(mode), nil
}
