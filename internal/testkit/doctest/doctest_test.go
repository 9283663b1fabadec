package doctest

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
)

func fenced(language, text string) Page {
	return parse("page.md", "```"+language+"\n"+text+"\n```\n")
}

func TestCallsAreFoundWhereAShellWouldRunThem(t *testing.T) {
	for line, want := range map[string][][]string{
		"sudo bin/tool a --b '' > out.yaml   # tool c":       {{"a", "--b", ""}},
		"if X=1 timeout 2h tool a \\\n  --b; then":           {{"a", "--b"}},
		`other "$(tool a)" 2>&1 | tool b "c d" || poweroff`:  {{"a"}, {"b", "c d"}},
		"lab exec node1 -- tool status":                      {{"status"}},
		"systemctl restart tool && ssh cp tool x=$(date -u)": {{"x=$(date -u)"}},
	} {
		var got [][]string
		for _, call := range fenced("sh", line).Calls("tool") {
			got = append(got, call.Args)
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}

func TestACallThatTheTreeWouldRefuseIsReported(t *testing.T) {
	newRoot := func() *cobra.Command {
		add := &cobra.Command{Use: "add", Args: cobra.ExactArgs(1), Run: func(*cobra.Command, []string) { t.Error("it ran") }}
		add.Flags().Int("port", 0, "")
		_ = add.MarkFlagRequired("port") // it exists
		root := &cobra.Command{Use: "tool"}
		root.AddCommand(cli.Group("node", "", add))
		return root
	}
	for line, want := range map[string]struct{ inBlock, inProse bool }{
		"tool node add a --port 1":   {true, true},
		"tool node add … --port":     {true, true},
		"tool version":               {true, true},
		"tool node add --help":       {true, true},
		"tool node add a":            {false, true},
		"tool node add a b --port 1": {false, true},
		"tool node add a --port N":   {false, true},
		"tool node add a --prot 1":   {false, false},
		"tool node ad a":             {false, false},
		"tool nod":                   {false, false},
	} {
		inBlock := accepts(newRoot(), fenced("sh", line).Calls("tool")[0])
		inProse := accepts(newRoot(), parse("page.md", "Run `"+line+"`.").Calls("tool")[0])
		if (inBlock == nil) != want.inBlock || (inProse == nil) != want.inProse {
			t.Errorf("%s: got %v in a block, and %v in the prose", line, inBlock, inProse)
		}
	}
}

func TestAReaderCarriesValuesFromOneHostToAnother(t *testing.T) {
	page := fenced("console", `node$ show
hash of rack1-07:  sha256:9f2c… (…)
abcdef.0123456789abcdef
cp$ enroll rack1-07 sha256:9f2c… abcdef.0123456789abcdef`)
	var typed []string
	r := Reader{Names: []string{"rack1-07", "node1"}, Run: func(host, line string) (string, error) {
		typed = append(typed, host+": "+line)
		return "more\n  hash of node1: sha256:0123abcd (RSA)\nz1y2x3.0000000000000000", nil
	}}
	r.Follow(t, page.Blocks)
	if want := []string{"node: show", "cp: enroll node1 sha256:0123abcd z1y2x3.0000000000000000"}; !slices.Equal(typed, want) {
		t.Errorf("it typed %q", typed)
	}
	if err := r.compare([]string{"sha256:9f2c…"}, "sha256:ffff"); err == nil || !strings.Contains(err.Error(), "0123abcd") {
		t.Errorf("another value for a hash that it had seen: got %v", err)
	}
}
