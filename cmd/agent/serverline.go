package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/serverconn"
)

// serverLine is the part of a command line that `spirelet-server join-command` prints.
type serverLine struct {
	trustDomain string
	hashes      []string
}

const lineHint = "on the server, `spirelet-server join-command` prints the whole line"

func (l *serverLine) addFlags(cmd *cobra.Command) {
	cmd.Flags().StringVar(&l.trustDomain, "trust-domain", "", "the SPIRE server's trust `domain`")
	cmd.Flags().StringSliceVar(&l.hashes, "ca-hash", nil, "the `hash` of the SPIRE root; may be repeated while a root is replaced")
}

func (l *serverLine) args(_ *cobra.Command, args []string) error {
	if len(args) != 1 || l.trustDomain == "" || len(l.hashes) == 0 {
		return hint.Wrap(errors.New("give the SPIRE server's HOST:PORT, --trust-domain and --ca-hash"), lineHint)
	}
	return nil
}

func (l *serverLine) parse(address string) (target serverconn.Target, err error) {
	if target.Address, err = config.ParseServer(address); err != nil {
		return target, hint.Wrap(err, lineHint)
	}
	if target.TrustDomain, err = config.ParseTrustDomain(l.trustDomain); err != nil {
		return target, hint.Wrap(err, lineHint)
	}
	target.Pins, err = parseEach(l.hashes, identity.ParseDigest)
	return target, hint.Wrap(err, lineHint)
}
