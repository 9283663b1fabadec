package process

import (
	"slices"
	"strings"
)

// Flag returns what a Kubernetes component takes a flag to be: the last one counts.
func Flag(args []string, name string) (value string, set bool) {
	if values := FlagValues(args, name); len(values) > 0 {
		return values[len(values)-1], true
	}
	return "", false
}

// FlagValues returns every value that a flag is given.
func FlagValues(args []string, name string) (values []string) {
	for i, arg := range args {
		key, text, joined := strings.Cut(arg, "=")
		switch {
		case strings.ReplaceAll(key, "_", "-") != "--"+name:
		case joined:
			values = append(values, text)
		case i+1 < len(args) && !strings.HasPrefix(args[i+1], "-"):
			values = append(values, args[i+1])
		default:
			values = append(values, "true")
		}
	}
	return values
}

// names reports whether an argument of the process is one of the files, or gives one to a flag.
func (p Process) names(files []string) bool {
	return slices.ContainsFunc(p.values(), func(value string) bool { return slices.Contains(files, value) })
}

// values returns each argument, and what follows its "=".
func (p Process) values() (values []string) {
	for _, word := range p.Args[1:] {
		_, value, _ := strings.Cut(word, "=")
		values = append(values, word, value)
	}
	return values
}
