package doctor

import (
	"context"
	"errors"
	"fmt"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/node/diskowner"
	"github.com/spirelet/spirelet/internal/node/prover"
	"github.com/spirelet/spirelet/internal/protocol/hostkey"
)

func checkCloud(ctx context.Context, n *node) (string, error) {
	cfg, err := n.settings()
	if err != nil {
		return "", err
	}
	if !prover.IsCloud(cfg, n.root) {
		return "", skipped(errors.New("this machine's evidence is its TPM"))
	}
	prover, err := prover.Prover(cfg, n.root)
	if err != nil {
		return "", err
	}
	record, err := diskowner.Load(n.root)
	if err != nil {
		return "", err
	}
	machine, err := hostkey.Machine(ctx, prover)
	if err == nil && record.IsOther(machine) {
		err = hint.Wrap(fmt.Errorf("this is %s, and its disk is a copy of that of %s", machine, record.Machine), rejoin)
	}
	return "the metadata service says that this is " + machine, err
}
