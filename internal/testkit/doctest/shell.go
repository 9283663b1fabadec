package doctest

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// Command is what a reader types at one prompt.
type Command struct {
	Place
	// Host is the prompt's name, as in "node$ ". An sh block has none.
	Host, Text string
	// Output has the lines that a console block shows below it.
	Output []string
}

var prompt = regexp.MustCompile(`^([\w-]*)\$ +(.*)$`)

// Commands returns those of an sh or console block.
func (b Block) Commands() (commands []Command) {
	if b.Language != "sh" && b.Language != "console" {
		return nil
	}
	for i, line := range strings.Split(strings.TrimSuffix(b.Text, "\n"), "\n") {
		place, last := Place{b.Path, b.Line + 1 + i}, len(commands)-1
		switch typed := prompt.FindStringSubmatch(line); {
		case last >= 0 && strings.HasSuffix(commands[last].Text, `\`):
			commands[last].Text += "\n" + line
		case b.Language == "sh":
			commands = append(commands, Command{Place: place, Text: line})
		case typed != nil:
			commands = append(commands, Command{Place: place, Host: typed[1], Text: typed[2]})
		case last >= 0 && line != "":
			commands[last].Output = append(commands[last].Output, line)
		}
	}
	return commands
}

// Call is one program and its arguments.
type Call struct {
	Place
	Args []string
	// Partial is set for a mention in the prose, and for a line that leaves words out with "…".
	Partial bool
}

var span = regexp.MustCompile("`([^`]+)`")

// Calls returns the page's calls of a program.
func (p Page) Calls(program string) (calls []Call) {
	add := func(place Place, line string, mention bool) {
		for _, words := range simpleCommands(line) {
			if path.Base(words[0]) == program {
				calls = append(calls, Call{place, words[1:], mention || slices.Contains(words, "…") || slices.Contains(words, "...")})
			}
		}
	}
	for _, block := range p.Blocks {
		for _, command := range block.Commands() {
			add(command.Place, command.Text, false)
		}
	}
	for _, mention := range p.Find(span) {
		add(mention.Place, mention.Text, true)
	}
	return calls
}

var (
	// A token is a comment, an operator, a redirection with its file, or a word.
	token        = regexp.MustCompile(`#.*|[|&;()]+|\d?[<>]+&? *[^\s|&;()]*|(?:'[^']*'|"[^"]*"|\$\([^)]*\)|[^\s|&;()<>'"])+`)
	quoted       = regexp.MustCompile(`'([^']*)'|"([^"]*)"`)
	redirection  = regexp.MustCompile(`^\d?[<>]`)
	substitution = regexp.MustCompile(`\$\(([^)]*)\)`)
	assignment   = regexp.MustCompile(`^\w+=`)
	// wrappers run the command that follows this many words.
	wrappers = map[string]int{"sudo": 1, "exec": 1, "if": 1, "then": 1, "else": 1, "do": 1, "until": 1, "!": 1, "timeout": 2, "ssh": 2}
)

// simpleCommands knows as much of the shell as the manual uses.
func simpleCommands(line string) (commands [][]string) {
	var words []string
	end := func() {
		for len(words) > 0 && (wrappers[words[0]] > 0 || assignment.MatchString(words[0])) {
			words = words[min(len(words), max(1, wrappers[words[0]])):]
		}
		if len(words) > 0 {
			commands = append(commands, words)
		}
		if i := slices.Index(words, "--"); i >= 0 && i+1 < len(words) { // as in `spirelet-lab exec`
			commands = append(commands, words[i+1:])
		}
		words = nil
	}
	for _, text := range token.FindAllString(strings.ReplaceAll(line, "\\\n", " "), -1) {
		switch {
		case text[0] == '#' || redirection.MatchString(text):
		case strings.Contains("|&;()", text[:1]):
			end()
		default:
			words = append(words, quoted.ReplaceAllString(text, "$1$2"))
			for _, inner := range substitution.FindAllStringSubmatch(text, -1) {
				commands = append(commands, simpleCommands(inner[1])...)
			}
		}
	}
	end()
	return commands
}
