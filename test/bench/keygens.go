package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/google/go-tpm/tpm2"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/lab"
	"github.com/spirelet/spirelet/pkg/attest/tpm"
)

// nodeCommand is a part of a benchmark that runs on a lab host.
func nodeCommand(name string, measure func(context.Context) (samples, error)) *cobra.Command {
	return &cobra.Command{Use: name, Hidden: true, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
		s, err := measure(cmd.Context())
		if err != nil {
			return err
		}
		return json.NewEncoder(cmd.OutOrStdout()).Encode(s)
	}}
}

// countKeygens stands between the TPM and its users while they rotate.
func countKeygens(ctx context.Context) (s samples, err error) {
	const own, tapped = lab.TPMSocket + ".own", lab.TPMSocket + ".tap"
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: tapped})
	if err != nil {
		return s, err
	}
	defer listener.Close()
	if err := os.Link(lab.TPMSocket, own); err != nil {
		return s, err
	}
	if err := os.Rename(tapped, lab.TPMSocket); err != nil {
		return s, err
	}
	defer func() { err = errors.Join(err, os.Rename(own, lab.TPMSocket)) }()
	var t tap
	go t.serve(listener, own)

	written, err := watchClientFile(ctx)
	if err != nil {
		return s, err
	}
	for round := range rounds + 1 {
		if _, ok := <-written; !ok {
			return s, errors.New("the client certificate does not rotate")
		}
		// What comes before the first write is not a whole rotation.
		if count := t.keygens.Swap(0); round > 0 {
			s.Values = append(s.Values, float64(count))
		} else {
			t.quoters.Clear()
		}
	}
	return s, t.checkItself(ctx)
}

// tap passes TPM commands on, and counts them.
type tap struct {
	keygens atomic.Int64
	// quoters holds the systemd unit of each process that asked for a quote.
	quoters sync.Map
}

// checkItself makes sure that a count of zero means something.
func (t *tap) checkItself(ctx context.Context) error {
	for _, unit := range []string{layout.DaemonUnit, layout.AgentUnit} {
		if _, seen := t.quoters.Load(unit); !seen {
			return fmt.Errorf("%s did not attest meanwhile", unit)
		}
	}
	empty, err := os.MkdirTemp("", "tpm")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(empty) }()
	if _, err := tpm.New(tpm.Config{Device: lab.TPMSocket, RunDir: empty}).Identify(ctx); err != nil {
		return err
	}
	if t.keygens.Load() == 0 {
		return errors.New("the keys of a first attestation were not counted")
	}
	return nil
}

func (t *tap) serve(listener *net.UnixListener, socket string) {
	for {
		client, err := listener.AcceptUnix()
		if err != nil {
			return
		}
		go t.relay(client, socket)
	}
}

func (t *tap) relay(client *net.UnixConn, socket string) {
	defer client.Close()
	chip, err := net.Dial("unix", socket)
	if err != nil {
		return
	}
	defer chip.Close()
	go func() { _, _ = io.Copy(client, chip) }()
	// A client writes each command at once, and waits for its response.
	const headerSize = 10
	for command := make([]byte, 4096); ; {
		n, err := io.ReadAtLeast(client, command, headerSize)
		if err != nil {
			return
		}
		switch tpm2.TPMCC(binary.BigEndian.Uint32(command[6:])) {
		case tpm2.TPMCCCreatePrimary, tpm2.TPMCCCreate, tpm2.TPMCCCreateLoaded:
			t.keygens.Add(1)
		case tpm2.TPMCCQuote:
			t.quoters.Store(unitOf(client), true)
		}
		if _, err := chip.Write(command[:n]); err != nil {
			return
		}
	}
}

// unitOf returns "" for a peer that is in neither of our units.
func unitOf(conn *net.UnixConn) (unit string) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return ""
	}
	_ = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err != nil {
			return
		}
		cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", peer.Pid))
		for _, ours := range []string{layout.DaemonUnit, layout.AgentUnit} {
			if strings.Contains(string(cgroups), "/"+ours) {
				unit = ours
			}
		}
	})
	return unit
}
