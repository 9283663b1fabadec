package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output"
	"github.com/spirelet/spirelet/internal/node/status"
)

// checkOutputs gives each output's first fault: in its settings, or else in the daemon's work.
func checkOutputs(ctx context.Context, n *node) (string, error) {
	settings, err := n.settings()
	if err != nil {
		return "", err
	}
	if len(settings.Outputs) == 0 {
		return "", skipped(errors.New("the configuration has no outputs"))
	}
	granted, err := n.state()
	if err != nil {
		return "", err
	}
	running := n.status().Outputs
	var faults findings
	for _, o := range settings.Outputs {
		i := slices.IndexFunc(running, func(r status.Output) bool { return r.Name == o.Name && r.Target == o.Target() })
		switch err := output.Check(ctx, n.root, []config.Output{o}, granted); {
		case err != nil:
			faults = append(faults, err)
		case i < 0:
			faults = append(faults, hint.Wrap(fmt.Errorf("output %s: no running daemon writes it", o.Name), "run `spirelet config apply`"))
		case running[i].Problem != nil:
			faults = append(faults, running[i].Problem.Err())
		}
	}
	return fmt.Sprintf("all %d are written", len(settings.Outputs)), faults.orNil()
}
