package yamlfile

import (
	"fmt"
	"regexp"
	"sort"
	"strconv"
	"strings"
)

// lookahead is how many lines the parser may have read beyond a mistake.
const lookahead = 64

var syntaxMessage = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line ([0-9]+): )?(.*)$`)

// syntaxError places the parser's error, which it gave after reading linesRead lines.
func (f *File) syntaxError(err error, linesRead int) error {
	m := syntaxMessage.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(m[1])
	cause := m[2]
	if line == 0 || strings.HasPrefix(cause, "did not find expected") {
		// For a misindented row the parser names the start of the whole list.
		// The mistake is on the first line that is enough to cause the error.
		first := max(line, linesRead-lookahead, 1)
		line = first + sort.Search(linesRead-first, func(i int) bool {
			_, prefixErr := decode(strings.NewReader(strings.Join(f.lines[:first+i], "\n") + "\n"))
			return prefixErr != nil && prefixErr.Error() == err.Error()
		})
	}
	switch text := f.lines[min(line, len(f.lines))-1]; {
	case strings.HasPrefix(strings.TrimLeft(text, " "), "\t"):
		cause = "the line is indented with a tab: use spaces"
	case strings.HasPrefix(text, "```"):
		cause = "the line is a Markdown fence: delete it"
	case cause == "did not find expected key" || cause == "did not find expected '-' indicator":
		cause = "the line does not fit those above it: check its indentation"
	}
	return &Error{f.name, line, fmt.Errorf("not valid YAML: %s", cause)}
}
