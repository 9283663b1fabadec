package docs

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/join/joinconfig"
	"github.com/spirelet/spirelet/internal/server/fleet/inventory"
	"github.com/spirelet/spirelet/internal/server/kubeadmconfig"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/testkit/doctest"
)

func TestEveryCodeBlockIsWhatItsLanguageSays(t *testing.T) {
	for _, page := range doctest.Pages(t) {
		for _, block := range page.Blocks {
			if err := checkBlock(t, block); err != nil {
				t.Errorf("%s: %v", block.Place, err)
			}
		}
	}
}

func checkBlock(t *testing.T, block doctest.Block) (err error) {
	switch block.Language {
	case "yaml":
		return checkYAML(t, block.Text)
	case "json":
		return json.Unmarshal([]byte(block.Text), new(json.RawMessage))
	case "csv":
		_, _, err = inventory.Read("the block", strings.NewReader(block.Text))
	case "go":
		squeeze := func(code string) string { return strings.Join(strings.Fields(code), " ") }
		if !strings.Contains(squeeze(goExamples(t)), squeeze(block.Text)) {
			err = errors.New("no example_test.go under pkg has this code, so nothing compiles it")
		}
	case "sh", "console": // each program's tests check the calls of it
		if len(block.Commands()) == 0 {
			err = errors.New("it has no command")
		}
	case "text", "ini", "hcl", "sql", "yaml foreign": // output, and other programs' files
	default:
		err = fmt.Errorf("no check knows the language %q", block.Language)
	}
	return err
}

func goExamples(t *testing.T) (code string) {
	files, _ := filepath.Glob(doctest.Checkout + "/pkg/*/example_test.go") // the pattern is valid
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		code += string(text)
	}
	return code
}

// checkYAML takes a part of a policy or of a node's configuration for either: both refuse unknown keys.
func checkYAML(t *testing.T, text string) error {
	has := func(start string) bool { return regexp.MustCompile("(?m)^" + start).MatchString(text) }
	if has("kind: JoinConfiguration") {
		_, err := joinconfig.Parse("the block", []byte(text), joinconfig.Flags{})
		return err
	}
	if has("apiVersion: kubeadm") {
		c, err := kubeadmconfig.Parse("the block", []byte(text))
		if err == nil {
			_, _, err = c.Edit(kubeadmconfig.Options{VerifyKubelets: true, KubeProxy: true})
		}
		return err
	}

	whole := text
	if !has("version:") {
		whole += "version: 1\n"
	}
	if !has("cluster:") {
		whole += `cluster: {apiServer: "https://cp.example:6443"}`
	}
	_, asPolicy := policy.Parse("as a policy", []byte(whole))
	if asPolicy == nil {
		return nil
	}
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	c, asConfig := config.LoadPartial(path)
	if asConfig == nil {
		return c.OutputErrors()
	}
	return errors.Join(asPolicy, asConfig)
}

func TestEveryMakeTargetExists(t *testing.T) {
	targets := find(t, `(?m)^([a-z][\w-]*):`, read(t, "Makefile"))
	for _, page := range doctest.Pages(t) {
		for _, call := range page.Calls("make") {
			for _, word := range call.Args {
				if !strings.Contains(word, "=") && word[0] != '-' && !slices.Contains(targets, word) {
					t.Errorf("%s: the Makefile has no target %q", call.Place, word)
				}
			}
		}
	}
}
