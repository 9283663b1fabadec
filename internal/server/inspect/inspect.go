// Package inspect explains a saved piece of a machine's evidence, with the
// parsers that the server itself uses.
package inspect

import (
	"errors"
	"fmt"
	"io"
	"os"
	"text/tabwriter"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/server/verify/eventlog"
)

// maxSize is the size of the largest file that is read, apart from CAs.
const maxSize = eventlog.MaxSize

// Kind is what a file turned out to be.
type Kind string

// The kinds of file.
const (
	KindEKCertificate Kind = "ek-certificate"
	KindEK            Kind = "ek"
	KindCAs           Kind = "ca-certificates"
	KindEventLog      Kind = "event-log"
	KindQuote         Kind = "quote"
	KindAzureDocument Kind = "azure-document"
)

// Request names a file, and others to check it against.
type Request struct {
	File string
	// CAs are for a certificate or a signed document.
	CAs []string
	// PCRs is for an event log or a quote.
	PCRs string
}

// Report is the output of `inspect`. Its JSON is stable. Every text in it may
// come from the file.
type Report struct {
	Kind          Kind           `json:"kind"`
	EK            *EK            `json:"ek,omitempty"`
	Certificates  int            `json:"certificates,omitempty"`
	EventLog      *EventLog      `json:"eventLog,omitempty"`
	Quote         *Quote         `json:"quote,omitempty"`
	AzureDocument *AzureDocument `json:"azureDocument,omitempty"`

	Verified    []string `json:"verified"`
	NotVerified []string `json:"notVerified"`
	// Problems are checks that failed.
	Problems []string `json:"problems"`
}

// errOtherKind passes a file on to the next reader.
var errOtherKind = errors.New("it is not an EK certificate, a public key, a binary event log or a quote")

// inspection is a report, and the files that it is being made from.
type inspection struct {
	Report
	data []byte
	cas  [][]byte
	pcrs pcrValues
}

// Explain reads the files of a request.
func Explain(r Request) (Report, error) {
	in := inspection{Report: Report{Verified: []string{}, NotVerified: []string{}, Problems: []string{}}}
	var err error
	if in.data, err = readFile(r.File, maxSize); err != nil {
		return Report{}, err
	}
	for _, path := range r.CAs {
		ca, err := readCA(path)
		if err != nil {
			return Report{}, err
		}
		in.cas = append(in.cas, ca)
	}
	if r.PCRs != "" {
		if in.pcrs, err = readPCRs(r.PCRs); err != nil {
			return Report{}, err
		}
	}
	if err := in.explain(); err != nil {
		return Report{}, fmt.Errorf("%s: %w", r.File, err)
	}
	// An option that was ignored must not look like a check that passed.
	if in.cas != nil && in.Kind != KindEKCertificate && in.Kind != KindAzureDocument {
		return Report{}, fmt.Errorf("--ca needs an EK certificate, and %s is of the kind %s", r.File, in.Kind)
	}
	if in.pcrs != nil && in.Kind != KindEventLog && in.Kind != KindQuote {
		return Report{}, fmt.Errorf("--pcrs needs an event log or a quote, and %s is of the kind %s", r.File, in.Kind)
	}
	return in.Report, nil
}

func (in *inspection) explain() error {
	for _, read := range []func() error{in.quote, in.eventLog, in.ek, in.azureDocument, in.companion} {
		if err := read(); !errors.Is(err, errOtherKind) {
			return err
		}
	}
	return hint.Wrap(errOtherKind, "`spirelet-server inspect --help` shows how to save each")
}

// readFile ignores the file's stated size: the kernel gives the event log a size of zero.
func readFile(path string, limit int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	switch {
	case err != nil:
		return nil, err
	case len(data) == 0:
		return nil, fmt.Errorf("%s is empty", path)
	case len(data) > limit:
		return nil, fmt.Errorf("%s is larger than %d MiB", path, limit>>20)
	}
	return data, nil
}

func note(list *[]string, format string, args ...any) {
	*list = append(*list, fmt.Sprintf(format, args...))
}

// A row prints one labelled line.
type row func(label, format string, args ...any)

// Print writes the report for a person.
func (r Report) Print(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	put := func(label, format string, args ...any) {
		fmt.Fprintf(table, "%s\t%s\n", cli.Printable(label), cli.Printable(fmt.Sprintf(format, args...)))
	}
	put("kind", "%s", r.Kind)
	switch r.Kind {
	case KindEK, KindEKCertificate:
		r.EK.print(put)
	case KindCAs:
		put("certificates", "%d", r.Certificates)
	case KindEventLog:
		r.EventLog.print(put)
	case KindQuote:
		r.Quote.print(put)
	case KindAzureDocument:
		r.AzureDocument.print(put)
	}
	fmt.Fprintln(table)
	for _, text := range r.Verified {
		put("verified", "%s", text)
	}
	for _, text := range r.NotVerified {
		put("not verified", "%s", text)
	}
	for _, text := range r.Problems {
		put("problem", "%s", text)
	}
	return table.Flush()
}
