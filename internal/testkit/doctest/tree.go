package doctest

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
)

// CheckCalls fails unless a program's command tree accepts each of the manual's
// calls of it. It runs none of them.
func CheckCalls(t *testing.T, newRoot func() *cobra.Command) {
	t.Helper()
	program, checked := newRoot().Name(), 0
	for _, page := range Pages(t) {
		for _, call := range page.Calls(program) {
			checked++
			if err := accepts(newRoot(), call); err != nil {
				t.Errorf("%s: %s %s: %v", call.Place, program, strings.Join(call.Args, " "), err)
			}
		}
	}
	if checked == 0 {
		t.Errorf("the manual never calls %s", program)
	}
}

func accepts(root *cobra.Command, call Call) error {
	// The tree gets version, help and completion only when it first runs.
	root.SetArgs([]string{"version"})
	root.SetOut(io.Discard)
	cli.Main(root)

	cmd, rest, err := root.Find(call.Args)
	if err != nil {
		return err
	}
	cmd.InitDefaultHelpFlag()
	if call.Partial {
		return knowsNames(cmd, rest)
	}
	if err := cmd.ParseFlags(rest); err != nil || cmd.Flags().Changed("help") {
		return err
	}
	return cmp.Or(cmd.ValidateArgs(cmd.Flags().Args()), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
}

func knowsNames(cmd *cobra.Command, words []string) error {
	for i, word := range words {
		flag, isFlag := strings.CutPrefix(strings.Trim(word, "[]"), "--")
		flag, _, _ = strings.Cut(flag, "=")
		switch {
		case word == "--":
			return nil
		case isFlag && cmd.Flag(flag) == nil:
			return fmt.Errorf("unknown flag --%s", flag)
		case i == 0 && !isFlag && word != "…" && cmd.HasSubCommands():
			return fmt.Errorf("unknown command %q", word)
		}
	}
	return nil
}
