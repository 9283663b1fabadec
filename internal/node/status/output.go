package status

import (
	"fmt"
	"io"
	"time"

	"github.com/spirelet/spirelet/internal/base/cli"
)

// Output is one of the outputs in the node's configuration.
type Output struct {
	Name   string `json:"name"`
	Target string `json:"target"`
	// NotAfter is when the first certificate that it was given expires.
	NotAfter time.Time `json:"notAfter,omitzero"`
	// Writes and Reloads count those of the daemon's process.
	Writes  int `json:"writes"`
	Reloads int `json:"reloads"`
	// Pending is set until the first write has been tried, and while a reload is due.
	Pending bool `json:"pending"`
	// Problem is among the warnings too.
	Problem *Problem `json:"problem,omitempty"`
}

// AddOutputs takes in the outputs. None of their faults makes a node not ready.
func (s *Status) AddOutputs(outputs []Output) {
	s.Outputs = outputs
	for _, output := range outputs {
		if output.Problem != nil {
			s.Warnings = append(s.Warnings, *output.Problem)
		}
	}
}

func printOutputs(table io.Writer, outputs []Output) {
	if len(outputs) > 0 {
		fmt.Fprintln(table, "\nOUTPUT\tSTATE\tWRITES\tRELOADS\tTARGET")
	}
	for _, o := range outputs {
		state := "ok"
		if o.Problem != nil {
			state = o.Problem.Code
		} else if o.Pending {
			state = "pending"
		}
		fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%s\n", cli.Printable(o.Name), cli.Printable(state), o.Writes, o.Reloads, cli.Printable(o.Target))
	}
}
