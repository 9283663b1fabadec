// Package cli is what all our commands share: how they print errors, JSON and untrusted text, and
// how they ask before a destructive step.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/version"
)

// ErrReported makes a command exit with status 1 after it has printed its own verdict.
var ErrReported = errors.New("already reported")

// Main runs the command line and returns the exit status. The commands'
// context ends at SIGINT, SIGTERM or SIGHUP; a second signal ends the process.
func Main(root *cobra.Command) int {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	defer stop()
	context.AfterFunc(ctx, func() {
		stop()
		signal.Ignore(syscall.SIGHUP) // a closing terminal sends more than one
	})

	root.SilenceErrors, root.SilenceUsage = true, true
	root.Version = version.Version
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return hint.Wrap(err, "see `%s --help`", cmd.CommandPath())
	})
	root.AddCommand(&cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run:   func(cmd *cobra.Command, _ []string) { fmt.Fprintln(cmd.OutOrStdout(), root.Name(), version.Version) },
	})
	hintUsage(root)
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if !errors.Is(err, ErrReported) {
		PrintError(root.ErrOrStderr(), root.Name(), err)
	}
	return 1
}

// hintUsage adds the usage line to each complaint about arguments, which cobra only counts.
func hintUsage(cmd *cobra.Command) {
	if check := cmd.Args; check != nil {
		cmd.Args = func(cmd *cobra.Command, args []string) error {
			err := check(cmd, args)
			switch {
			case hint.Of(err) != "":
				return err
			case cmd.HasSubCommands():
				return hint.Wrap(err, "see `%s --help`", cmd.CommandPath())
			}
			return hint.Wrap(err, "the usage is `%s`; see `%s --help`", cmd.UseLine(), cmd.CommandPath())
		}
	}
	for _, sub := range cmd.Commands() {
		hintUsage(sub)
	}
}

// Group returns a command that only holds others. Unlike a bare cobra command,
// it fails on a misspelt subcommand.
func Group(use, short string, commands ...*cobra.Command) *cobra.Command {
	group := &cobra.Command{
		Use:   use,
		Short: short,
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	group.AddCommand(commands...)
	return group
}

// PrintError writes err, then its hint.
func PrintError(w io.Writer, program string, err error) {
	for line := range strings.SplitSeq(strings.TrimSpace(err.Error()), "\n") {
		if line != "" {
			fmt.Fprintf(w, "%s: %s\n", program, Printable(strings.TrimLeft(line, "\t")))
		}
	}
	if text := hint.Of(err); text != "" {
		fmt.Fprintf(w, "hint: %s\n", Printable(text))
	}
}

// Printable escapes every character that a terminal would act on, tabs and
// newlines included.
func Printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// PrintJSON writes a command's --json output.
func PrintJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// Confirm asks the question, unless --yes was given, and returns an error for
// every answer but yes.
func Confirm(cmd *cobra.Command, yes bool, question string) error {
	if yes {
		return nil
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "%s [y/N] ", question)
	answers := make(chan string, 1)
	go func() {
		// Unbuffered, so that the answer to a later question stays in the input.
		var answer string
		if _, err := fmt.Fscanln(cmd.InOrStdin(), &answer); err != nil {
			answer = "no"
		}
		answers <- strings.ToLower(answer)
	}()
	select {
	case answer := <-answers:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-cmd.Context().Done():
	}
	return hint.Wrap(errors.New("not confirmed; nothing was changed"), "pass --yes to go ahead without the question")
}

// Step announces a piece of work on a line of its own. Its name may be matched by scripts.
func Step(w io.Writer, name, format string, args ...any) {
	fmt.Fprintf(w, "[%s] %s\n", name, Printable(fmt.Sprintf(format, args...)))
}
