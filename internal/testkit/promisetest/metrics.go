package promisetest

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	family = regexp.MustCompile(`# HELP (spirelet_\w+) (.*)\n# TYPE \w+ (\w+)\n(.*)`)
	label  = regexp.MustCompile(`[{,](\w+)="`)
)

// Metrics checks a program's metrics against their list, and against
// docs/reference/metrics.md. The scrape must have a sample of each.
func Metrics(t *testing.T, program, scrape string) {
	t.Helper()
	var offered []string
	table := "| metric | type | labels | |\n|---|---|---|---|\n"
	for _, match := range family.FindAllStringSubmatch(scrape, -1) {
		name, help, kind, firstSample := match[1], match[2], match[3], match[4]
		var labels []string
		for _, match := range label.FindAllStringSubmatch(firstSample, -1) {
			labels = append(labels, match[1])
		}
		labels = slices.DeleteFunc(labels, func(label string) bool { return label == "le" })
		// On one line, because a further label changes what a query matches.
		offered = append(offered, fmt.Sprintf("%s{%s}: %s", name, strings.Join(labels, ","), kind))
		table += fmt.Sprintf("| `%s` | %s | %s | %s |\n", name, kind, strings.Join(labels, ", "), cell(help))
	}
	Keep(t, program+".metrics.txt", offered)
	document(t, "docs/reference/metrics.md", program, table)
}
