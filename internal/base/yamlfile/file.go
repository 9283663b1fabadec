// Package yamlfile reads and edits the YAML files that people write. Reading is
// strict, and every error names the file and the line. Editing keeps comments.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// MaxSize is the size of the largest file that is read, in bytes.
	MaxSize = 16 << 20

	maxDepth = 32
	// maxValues bounds a file with all its aliases expanded.
	maxValues = 2_000_000
)

// Error is a mistake in a file. Line is 0 when it concerns the whole file.
type Error struct {
	File string
	Line int
	Err  error
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return fmt.Sprintf("%s: %v", e.File, e.Err)
	}
	return fmt.Sprintf("%s:%d: %v", e.File, e.Line, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// File is a parsed YAML file.
type File struct {
	name  string
	docs  []*yaml.Node
	lines []string
	crlf  bool
}

// ReadBytes returns the content of the file at path, or an error if it is
// larger than MaxSize.
func ReadBytes(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, MaxSize+1))
	if err != nil {
		return nil, err
	}
	return data, checkSize(path, data)
}

func checkSize(name string, data []byte) error {
	if len(data) > MaxSize {
		return &Error{File: name, Err: fmt.Errorf("the file is larger than %d MiB", MaxSize>>20)}
	}
	return nil
}

// structuralNBSP finds a non-breaking space in the indentation or after a key.
var structuralNBSP = regexp.MustCompile(`^[ -]*([\w.-]+:)?\x{a0}`)

// Parse parses data, which errors will call name.
func Parse(name string, data []byte) (*File, error) {
	if err := checkSize(name, data); err != nil {
		return nil, err
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, &Error{File: name, Err: err}
	}
	if err := checkLength(data); err != nil {
		return nil, &Error{File: name, Err: err}
	}
	// The parser finds a blank line after each comment that ends in CRLF.
	text := strings.ReplaceAll(strings.ReplaceAll(string(data), "\r\n", "\n"), "\r", "\n")
	f := &File{name: name, lines: splitLines(text), crlf: bytes.Contains(data, []byte("\r\n"))}
	for i, line := range f.lines {
		if !utf8.ValidString(line) || strings.ContainsRune(line, 0) {
			return nil, &Error{name, i + 1, errors.New("this is not UTF-8 text: save the file as UTF-8")}
		}
		if strings.Contains(line, "\u00a0") && structuralNBSP.MatchString(line) {
			return nil, &Error{name, i + 1, errors.New("the line has a non-breaking space, as text from a web page may: use a plain one")}
		}
	}

	input := strings.NewReader(text)
	if f.docs, err = decode(input); err != nil {
		return nil, f.syntaxError(err, len(splitLines(text[:len(text)-input.Len()])))
	}
	budget := maxValues
	for _, doc := range f.docs {
		if err := f.checkLimits(doc, 0, &budget); err != nil {
			return nil, err
		}
	}
	return f, nil
}

// rareLineEnds end a line, and so a comment, for the parser too.
var rareLineEnds = strings.NewReplacer("\u0085", "\n", "\u2028", "\n", "\u2029", "\n")

func splitLines(text string) []string { return strings.Split(rareLineEnds.Replace(text), "\n") }

// checkLength counts lines, and the signs that start a value, because the parser needs about
// 200 bytes for each value and returns none before it has built them all.
func checkLength(data []byte) error {
	var lines, values int
	for i, c := range data {
		switch c {
		case '\n':
			lines++
		case '\r':
			if i+1 == len(data) || data[i+1] != '\n' {
				lines++
			}
		case ',', '[', '{':
			values++
		case '-', ':', '?':
			if i+1 == len(data) || data[i+1] <= ' ' {
				values++
			}
		}
	}
	if lines > maxValues {
		return fmt.Errorf("the file has more than %d lines", maxValues)
	}
	if values > maxValues {
		return fmt.Errorf("the file holds more than %d values", maxValues)
	}
	return nil
}

func decode(input io.Reader) (docs []*yaml.Node, err error) {
	for decoder := yaml.NewDecoder(input); ; {
		doc := new(yaml.Node)
		if err := decoder.Decode(doc); errors.Is(err, io.EOF) {
			return docs, nil
		} else if err != nil {
			return nil, err
		}
		docs = append(docs, doc)
	}
}

// checkLimits follows aliases, so it also stops alias bombs and cycles.
func (f *File) checkLimits(n *yaml.Node, depth int, budget *int) error {
	if depth > maxDepth {
		return &Error{f.name, n.Line, fmt.Errorf("values are nested more than %d deep", maxDepth)}
	}
	if *budget--; *budget < 0 {
		return &Error{f.name, n.Line, fmt.Errorf("the file holds more than %d values, aliases included", maxValues)}
	}
	for _, child := range resolve(n).Content {
		if err := f.checkLimits(child, depth+1, budget); err != nil {
			return err
		}
	}
	return nil
}

// Documents returns the top value of each document that is not empty.
func (f *File) Documents() []Value {
	var values []Value
	for _, doc := range f.docs {
		if v := (Value{file: f, node: doc.Content[0]}); !v.IsNull() {
			values = append(values, v)
		}
	}
	return values
}

// ErrEmpty is the cause that ParseOne gives for a file with no settings.
var ErrEmpty = errors.New("the file is empty")

// ParseOne is Parse for a file that must hold exactly one document, and also returns
// that document's top value. With ErrEmpty it still returns the file, for AddDocument.
func ParseOne(name string, data []byte) (*File, Value, error) {
	f, err := Parse(name, data)
	if err != nil {
		return nil, Value{}, err
	}
	switch docs := f.Documents(); len(docs) {
	case 0:
		return f, Value{}, &Error{File: name, Err: ErrEmpty}
	case 1:
		return f, docs[0], nil
	default:
		return nil, Value{}, docs[1].Errorf("a second YAML document starts here: the file must hold one")
	}
}
