package cli_test

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
)

func TestOtherPeoplesTextStaysTextInAnError(t *testing.T) {
	var out strings.Builder
	cli.PrintError(&out, "spirelet", hint.Wrap(errors.New("héllo \x1b[2J\u202e"), "try\nhint: rm -rf"))
	if want := "spirelet: héllo \\x1b[2J\\u202e\nhint: try\\nhint: rm -rf\n"; out.String() != want {
		t.Errorf("got %q", out.String())
	}
}

func TestAMissingArgumentIsNamedUnlessTheCommandHasItsOwnHint(t *testing.T) {
	for want, check := range map[string]cobra.PositionalArgs{
		"hint: the usage is `server backup FILE [flags]`; see `server backup --help`\n": cobra.ExactArgs(1),
		"hint: its own\n": func(*cobra.Command, []string) error { return hint.Wrap(errors.New("no file"), "its own") },
	} {
		var out strings.Builder
		root := cli.Group("server", "", &cobra.Command{Use: "backup FILE", Args: check, Run: func(*cobra.Command, []string) {}})
		root.SetArgs([]string{"backup"})
		root.SetErr(&out)
		if status := cli.Main(root); status != 1 || !strings.HasSuffix(out.String(), want) {
			t.Errorf("status %d, and %q; want %q", status, out.String(), want)
		}
	}
}

func TestOnlyYesConfirms(t *testing.T) {
	for answer, want := range map[string]bool{"y\n": true, "YES\r\n": true, "\n": false, "": false, "no\n": false, "yep\n": false, "y or n\n": false, " y": true} {
		cmd := new(cobra.Command)
		cmd.SetContext(t.Context())
		cmd.SetIn(strings.NewReader(answer))
		cmd.SetErr(io.Discard)
		if err := cli.Confirm(cmd, false, "Sure?"); (err == nil) != want {
			t.Errorf("%q: %v", answer, err)
		}
	}
}

func TestEachQuestionTakesOneLineOfAPipe(t *testing.T) {
	cmd := new(cobra.Command)
	cmd.SetContext(t.Context())
	cmd.SetIn(io.MultiReader(strings.NewReader("y\ny\nn\n"))) // only a Reader, like a pipe
	cmd.SetErr(io.Discard)
	for i, want := range []bool{true, true, false} {
		if err := cli.Confirm(cmd, false, "Sure?"); (err == nil) != want {
			t.Errorf("question %d: %v", i+1, err)
		}
	}
}
