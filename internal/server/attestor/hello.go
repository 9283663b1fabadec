package attestor

import (
	"context"
	"fmt"
	"regexp"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/pkg/attest"
)

const sameRelease = "install the same release of spirelet on the node and the server, the server first"

var keysHash = regexp.MustCompile(`^([0-9a-f]{64})?$`)

// readHello cannot be stalled: SPIRE has the hello before it opens the stream.
func (e *exchange) readHello(ctx context.Context) (hello wire.Hello, sent []byte, err error) {
	first, err := e.receive(ctx)
	if err == nil {
		hello, err = e.parseHello(first.GetPayload())
	}
	return hello, first.GetPayload(), err
}

func (e *exchange) parseHello(sent []byte) (wire.Hello, error) {
	hello, err := wire.Decode[wire.Hello](sent, wire.MaxHello)
	if hello.Version != wire.Version && (err == nil || hello.Version != 0) {
		return hello, &attest.Refusal{Code: wire.CodeUnsupportedVersion, Hint: sameRelease,
			Message: fmt.Sprintf("the node speaks version %d of the exchange, and the server %d", hello.Version, wire.Version)}
	}
	if err != nil {
		return hello, badMessage("the hello cannot be read: %.200s", err)
	}
	if e.verifiers[hello.Kind] == nil {
		return hello, &attest.Refusal{Code: wire.CodeUnsupportedKind, Hint: sameRelease,
			Message: fmt.Sprintf("the server cannot verify evidence of the kind %.40q", hello.Kind)}
	}
	e.kind = hello.Kind
	switch purpose := attest.Purpose(hello.Purpose); {
	case purpose != attest.Agent && purpose != attest.Rotation:
		return hello, badMessage("%.40q is not a purpose", hello.Purpose)
	case len(hello.Hostname) > wire.MaxHostname:
		return hello, badMessage("the hostname is longer than %d bytes", wire.MaxHostname)
	case len(hello.Addresses) > wire.MaxAddresses:
		return hello, badMessage("the node claims more than %d addresses", wire.MaxAddresses)
	case !keysHash.MatchString(hello.Keys):
		return hello, badMessage("the hash of the keys is not 64 hex digits")
	}
	for _, address := range hello.Addresses {
		// A zone is free text of any length.
		if !address.IsValid() || address.Zone() != "" {
			return hello, badMessage("a claimed address is empty or has a zone")
		}
	}
	e.purpose, e.keys = hello.Purpose, hello.Keys
	return hello, nil
}

func badMessage(format string, args ...any) error {
	return &attest.Refusal{Code: wire.CodeBadMessage, Message: fmt.Sprintf(format, args...), Hint: sameRelease}
}
