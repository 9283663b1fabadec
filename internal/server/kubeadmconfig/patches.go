package kubeadmconfig

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
	"github.com/spirelet/spirelet/internal/server/cluster"
)

// Patches are a folder for kubeadm's --patches. They are not applied here, only searched
// for what they name. The zero value has none.
type Patches struct {
	// Dir is absolute.
	Dir   string
	byPod map[string]patch
}

// patch is all the files for one static pod.
type patch struct {
	// words are their keys and values.
	words []string
	// rewritesCommand is a file that replaces the command line, or edits it by position.
	rewritesCommand string
	// executables are the words that the files put first in the main container's command. "" stands for a removed command.
	executables []string
}

// commandPath is where a JSON patch finds the main container's command.
const commandPath = "/spec/containers/0/command"

var (
	patchFile     = regexp.MustCompile(`^(kube-apiserver|kube-controller-manager|kube-scheduler|etcd).*\.(json|yaml)$`)
	wordOfCommand = regexp.MustCompile(`^` + commandPath + `/\d+$`)
)

// PatchesDir returns the folder that the InitConfiguration names, or "".
func (c *Config) PatchesDir() string { return c.init.Get("patches").Get("directory").String() }

// ReadPatches reads those of a folder's files that are for the control plane.
func ReadPatches(dir string) (Patches, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return Patches{}, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return Patches{}, hint.Wrap(err, "copy the patches to this host, under the path that they have on the control-plane hosts")
	}
	patches := Patches{dir, map[string]patch{}}
	for _, entry := range entries {
		if target := patchFile.FindStringSubmatch(entry.Name()); target != nil && !entry.IsDir() {
			p := patches.byPod[target[1]]
			if err := p.read(target[1], filepath.Join(dir, entry.Name())); err != nil {
				return Patches{}, err
			}
			patches.byPod[target[1]] = p
		}
	}
	return patches, nil
}

func (p *patch) read(pod, file string) error {
	text, err := yamlfile.ReadBytes(file)
	if err != nil {
		return err
	}
	if _, err := yamlfile.Parse(file, text); err != nil { // for its limits and its messages
		return err
	}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
		p.add(pod, file, &document)
	}
}

func (p *patch) add(pod, file string, n *yaml.Node) {
	var operation struct{ Op, Path string }
	switch {
	case n.Kind == yaml.ScalarNode:
		p.words = append(p.words, n.Value)
	case n.Kind == yaml.SequenceNode && len(n.Content) > 0 && path.Base(n.Content[0].Value) == pod,
		n.Kind == yaml.MappingNode && n.Decode(&operation) == nil && operation.Op != "add" && wordOfCommand.MatchString(operation.Path):
		p.rewritesCommand = file
	}
	if executable, ok := executableSetBy(pod, n); ok {
		p.executables = append(p.executables, executable)
	}
	for _, child := range n.Content {
		p.add(pod, file, child)
	}
}

// executableSetBy returns the first word of the main container's command, if n replaces or prefixes that command.
// n can do so as a container in a patch of any kind, or as an operation of a JSON patch.
func executableSetBy(pod string, n *yaml.Node) (executable string, ok bool) {
	var fields struct {
		Name, Op, Path string
		Command, Value yaml.Node
	}
	if n.Kind != yaml.MappingNode || n.Decode(&fields) != nil {
		return "", false
	}
	writes := fields.Op == "add" || fields.Op == "replace"
	var command []string
	var err error
	switch {
	case fields.Name == pod && !fields.Command.IsZero():
		err = fields.Command.Decode(&command)
	case writes && fields.Path == commandPath:
		err = fields.Value.Decode(&command)
	case writes && fields.Path == commandPath+"/0":
		return fields.Value.Value, true
	default:
		return "", fields.Op == "remove" && fields.Path == commandPath
	}
	return firstWord(command), err == nil
}

func firstWord(command []string) string {
	if len(command) == 0 {
		return ""
	}
	return command[0]
}

// flags returns those that the patches of a pod name.
func (p Patches) flags(pod string) cluster.Flags {
	flags := cluster.Flags{}
	for _, word := range p.byPod[pod].words {
		if flag, ok := strings.CutPrefix(word, "--"); ok {
			name, value, _ := strings.Cut(flag, "=")
			flags[name] = append(flags[name], value)
		}
	}
	return flags
}

func (p Patches) sets(pod, flag string) bool { return len(p.flags(pod)[flag]) > 0 }

// names reports whether the patches of a pod have a word as a key, as a value, or in the path of an operation.
func (p Patches) names(pod, word string) bool {
	return word != "" && slices.ContainsFunc(p.byPod[pod].words, func(w string) bool {
		return w == word || strings.HasPrefix(w, "/spec/") && slices.Contains(strings.Split(w, "/"), word)
	})
}

// check refuses patches that would override or break the settings of an edited configuration.
func (p Patches) check(c *Config) error {
	for _, program := range c.programs() {
		var ours []string
		flags := program.flags()
		for flag := range flags {
			if program.isOurs(flag, flags) {
				ours = append(ours, flag)
			}
		}
		if program.pod == cluster.APIServerPod && Denies(flags) {
			ours = slices.Concat(ours, modeFlags, []string{maxTokenFlag, extendTokenFlag})
			if slices.Contains(plugins(p.flags(program.pod)[disablePluginsFlag]), nodeRestriction) {
				ours = append(ours, disablePluginsFlag)
			}
		}
		move := fmt.Sprintf("move that into %s.extraArgs of the configuration", strings.Join(program.path, "."))
		if file := p.byPod[program.pod].rewritesCommand; file != "" && len(ours) > 0 {
			return hint.Wrap(fmt.Errorf("%s replaces the command of %s, or changes it by position, and spirelet changes that command too", file, program.pod), "%s", move)
		}
		slices.Sort(ours)
		for _, flag := range ours {
			if p.sets(program.pod, flag) {
				return hint.Wrap(fmt.Errorf("a patch in %s gives %s --%s, which conflicts with spirelet's settings", p.Dir, program.pod, flag), "%s", move)
			}
		}
	}
	return nil
}
