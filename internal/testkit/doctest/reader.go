package doctest

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// Reader follows a page as a user does: it types the commands with its own names
// and addresses, and copies each hash and token from the output that showed it.
type Reader struct {
	// Names has pairs of a text on the page and what to type for it.
	Names []string
	// Run runs a line at the prompt of that name, and returns all that it printed.
	Run func(host, line string) (string, error)
}

// Follow runs the blocks' commands. Each must succeed, and print the lines that are shown below it.
func (r *Reader) Follow(t testing.TB, blocks []Block) {
	t.Helper()
	for _, block := range blocks {
		for _, command := range block.Commands() {
			line := r.Fill(command.Text)
			t.Logf("%s$ %s", command.Host, line)
			output, err := r.Run(command.Host, line)
			if err == nil {
				err = r.compare(command.Output, output)
			}
			if err != nil {
				t.Fatalf("%s: %v\n%s", command.Place, err, output)
			}
		}
	}
}

// Fill puts the reader's names, and the values that it has seen, into a text of the page.
func (r *Reader) Fill(text string) string { return strings.NewReplacer(r.Names...).Replace(text) }

// madeUp matches the manual's shortened hashes and its bootstrap token, and realValue what stands in their place.
var madeUp = regexp.MustCompile(`[0-9a-f]{4}…|abcdef\.0123456789abcdef`)

const realValue = `([0-9a-f]{8,}|\w{6}\.\w{16})`

func (r *Reader) compare(shown []string, output string) error {
	for _, line := range shown {
		line = strings.Join(strings.Fields(r.Fill(line)), " ")
		literals := madeUp.Split(line, -1)
		for i := range literals {
			literals[i] = strings.NewReplacer(" ", " +", "…", ".*").Replace(regexp.QuoteMeta(literals[i]))
		}
		found := regexp.MustCompile(`(?m)^ *` + strings.Join(literals, realValue) + ` *$`).FindStringSubmatch(output)
		if found == nil {
			return fmt.Errorf("it did not print %q", line)
		}
		for i, value := range madeUp.FindAllString(line, -1) {
			r.Names = slices.Concat(r.Names, []string{value, found[i+1]})
		}
	}
	return nil
}
