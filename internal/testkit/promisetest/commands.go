package promisetest

import (
	"encoding"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// Commands checks a program's commands, flags and JSON fields against their
// list, and against docs/reference/commands.md. The keys of outputs are command lines
// with --json, and the values are the types that they print.
func Commands(t *testing.T, program *cobra.Command, outputs map[string]reflect.Type) {
	t.Helper()
	var offered []string
	for line, output := range outputs {
		offered = append(offered, fields(program.Name()+" "+line+" ", output)...)
	}
	table := "| command | flag | |\n|---|---|---|\n"
	for _, cmd := range descendants(program) {
		path := cmd.CommandPath()
		offered = append(offered, path)
		rows := fmt.Sprintf("| `%s` | | %s |\n", cell(strings.TrimPrefix(cmd.Parent().CommandPath()+" "+cmd.Use, program.Name()+" ")), cell(cmd.Short))
		cmd.Flags().VisitAll(func(f *pflag.Flag) {
			offered = append(offered, fmt.Sprintf("%s --%s: %s, default %q", path, f.Name, f.Value.Type(), f.DefValue))
			if f.Shorthand != "" {
				offered = append(offered, fmt.Sprintf("%s -%s: --%s", path, f.Shorthand, f.Name))
			}
			if !f.Hidden {
				rows += flagRow(f)
			}
		})
		if cmd.Flag("json") != nil && outputs[strings.TrimPrefix(path, program.Name()+" ")+" --json"] == nil {
			t.Errorf("the test does not say what `%s --json` prints", path)
		}
		// Hidden commands are promised too: installed units name them.
		if !cmd.Hidden && !cmd.HasSubCommands() {
			table += rows
		}
	}
	Keep(t, program.Name()+".txt", offered)
	document(t, "docs/reference/commands.md", program.Name(), table)
}

func descendants(cmd *cobra.Command) (all []*cobra.Command) {
	for _, child := range cmd.Commands() {
		all = append(append(all, child), descendants(child)...)
	}
	return all
}

func flagRow(f *pflag.Flag) string {
	argument, usage := pflag.UnquoteUsage(f)
	name := strings.TrimSpace("--" + f.Name + " " + strings.ToUpper(argument))
	if f.Shorthand != "" {
		name = "-" + f.Shorthand + ", " + name
	}
	if !slices.Contains([]string{"", "false", "[]", "0", "0s"}, f.DefValue) {
		usage += " (default: " + f.DefValue + ")"
	}
	return fmt.Sprintf("| | `%s` | %s |\n", name, cell(usage))
}

// fields lists the values in the JSON of a type, each with its path and its JSON type.
func fields(path string, of reflect.Type) (lines []string) {
	switch kind := of.Kind(); {
	case kind == reflect.Pointer:
		return fields(path, of.Elem())
	case kind == reflect.String, of.Implements(reflect.TypeFor[encoding.TextMarshaler]()), kind == reflect.Slice && of.Elem().Kind() == reflect.Uint8:
		return []string{path + ": string"}
	case kind == reflect.Bool:
		return []string{path + ": boolean"}
	case kind == reflect.Slice, kind == reflect.Array:
		return fields(path+"[]", of.Elem())
	case kind == reflect.Map:
		return fields(path+".*", of.Elem())
	case kind != reflect.Struct:
		return []string{path + ": number"}
	}
	for field := range of.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case field.Anonymous && name == "":
			lines = append(lines, fields(path, field.Type)...)
		case field.IsExported() && name != "-":
			if name == "" {
				name = field.Name
			}
			lines = append(lines, fields(path+"."+name, field.Type)...)
			if !strings.Contains(options, "omit") {
				lines = append(lines, path+"."+name+": always there")
			}
		}
	}
	return lines
}
