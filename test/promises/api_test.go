package promises

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/testkit/promisetest"
)

const module = "github.com/spirelet/spirelet/"

// The API is kept as lines of text, as Go's own is. Unlike apidiff's binary
// baseline they can be reviewed, and they need no tag or history.
func TestPromisedAPIStays(t *testing.T) {
	// go test reuses a result until a folder that the test has read changes.
	must(t, filepath.WalkDir("../../pkg", func(_ string, _ fs.DirEntry, err error) error { return err }))
	list := exec.Command("go", "list", "-export", "-f", "{{.ImportPath}} {{.Export}}", module+"pkg/...")
	list.Stderr = t.Output()
	listed, err := list.Output()
	must(t, err)
	a := api{seen: map[string]bool{}}
	for line := range strings.Lines(string(listed)) {
		path, compiled, _ := strings.Cut(strings.TrimSpace(line), " ")
		if strings.Contains(path+"/", "/internal/") {
			continue
		}
		pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(compiled) }).Import(path)
		must(t, err)
		for _, name := range pkg.Scope().Names() {
			if token.IsExported(name) {
				a.object(pkg.Scope().Lookup(name))
			}
		}
	}
	promisetest.Keep(t, "api.txt", a.lines)
}

// api collects a line for each thing that a program can rely on.
type api struct {
	lines []string
	seen  map[string]bool
}

func (a *api) add(format string, args ...any) {
	a.lines = append(a.lines, strings.ReplaceAll(fmt.Sprintf(format, args...), module, ""))
}

func (a *api) object(o types.Object) {
	name := o.Pkg().Path() + "." + o.Name()
	if a.seen[name] {
		return
	}
	a.seen[name] = true
	switch o := o.(type) {
	case *types.Const:
		a.add("%s: const %s = %s", name, a.spell(o.Type()), o.Val().ExactString())
	case *types.Var:
		a.add("%s: var %s", name, a.spell(o.Type()))
	case *types.Func:
		a.add("%s: %s", name, a.spell(o.Type()))
	case *types.TypeName:
		if o.IsAlias() {
			a.add("%s: = %s", name, a.spell(types.Unalias(o.Type())))
		} else {
			a.definition(o.Type().String(), o.Type())
		}
	}
}

func (a *api) definition(name string, of types.Type) {
	switch underlying := of.Underlying().(type) {
	case *types.Interface:
		// On one line, because a further method breaks those who implement it.
		var methods []string
		for method := range underlying.Methods() {
			methods = append(methods, method.Name()+" "+a.spell(method.Type()))
		}
		a.add("%s: interface{%s}", name, strings.Join(methods, "; "))
		return
	case *types.Struct:
		a.add("%s: struct", name)
		for i := range underlying.NumFields() {
			if field := underlying.Field(i); field.Exported() || field.Embedded() {
				a.add("%s.%s: field %s", name, field.Name(), strings.TrimSpace(a.spell(field.Type())+" "+underlying.Tag(i)))
			}
		}
		if types.Comparable(of) {
			a.add("%s: comparable", name)
		}
	default:
		a.add("%s: type %s", name, a.spell(underlying))
	}
	for receiver, set := range map[string]types.Type{"value": of, "pointer": types.NewPointer(of)} {
		for method := range types.NewMethodSet(set).Methods() {
			if method.Obj().Exported() {
				a.add("%s.%s: %s method %s", name, method.Obj().Name(), receiver, a.spell(method.Type()))
			}
		}
	}
}

// spell writes a type. Our types within it are promised with it, even internal and unexported ones.
func (a *api) spell(of types.Type) string {
	switch of := types.Unalias(of).(type) {
	case *types.Named:
		if strings.HasPrefix(of.String(), module) {
			a.object(of.Obj())
		}
	case interface{ Elem() types.Type }:
		a.spell(of.Elem())
	case *types.Signature:
		return a.signature(of)
	}
	return of.String()
}

// signature leaves out the names of parameters, which may change.
func (a *api) signature(of *types.Signature) string {
	var constraints, parameters, results []string
	for parameter := range of.TypeParams().TypeParams() {
		constraints = append(constraints, a.spell(parameter.Constraint()))
	}
	for parameter := range of.Params().Variables() {
		parameters = append(parameters, a.spell(parameter.Type()))
	}
	if last := len(parameters) - 1; of.Variadic() {
		parameters[last] = "..." + strings.TrimPrefix(parameters[last], "[]")
	}
	for result := range of.Results().Variables() {
		results = append(results, a.spell(result.Type()))
	}
	text := fmt.Sprintf("func%v(%s) (%s)", constraints, strings.Join(parameters, ", "), strings.Join(results, ", "))
	return strings.TrimSuffix(strings.Replace(text, "func[]", "func", 1), " ()")
}
