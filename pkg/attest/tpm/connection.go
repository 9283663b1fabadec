package tpm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/retry"
)

const (
	headerSize = 10
	maxMessage = 4096
	// tagTPM12 opens every response of a TPM 1.2.
	tagTPM12   = 0x00c4
	maxBackoff = 500 * time.Millisecond
)

var errTPM12 = errors.New("it is a TPM 1.2")

// connection is a go-tpm transport. go-tpm's own have no deadline, do not
// repeat a command on YIELDED or TESTING, and fail on a signal.
type connection struct {
	stream   io.ReadWriteCloser
	deadline time.Time
	// broken is set once responses may be out of step with commands.
	broken error
}

func connect(path string, isSocket bool, deadline time.Time) (*connection, error) {
	if isSocket {
		conn, err := (&net.Dialer{Deadline: deadline}).Dial("unix", path)
		if err != nil {
			return nil, err
		}
		if err := conn.SetDeadline(deadline); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return &connection{stream: conn, deadline: deadline}, nil
	}
	// Not os.OpenFile, which makes the descriptor non-blocking: Linux then
	// answers a read that comes before the response with an end of file.
	fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &connection{stream: os.NewFile(uintptr(fd), path), deadline: deadline}, nil
}

// Send runs one command, and repeats it while the TPM asks for that.
func (c *connection) Send(command []byte) ([]byte, error) {
	if c.broken != nil {
		return nil, c.broken
	}
	if len(command) > maxMessage {
		return nil, fmt.Errorf("the command has %d bytes, and the limit is %d", len(command), maxMessage)
	}
	backoff := retry.Backoff{First: time.Millisecond, Max: maxBackoff}
	for {
		response, err := c.roundTrip(command)
		if err != nil {
			c.broken = err
			return nil, err
		}
		code := tpm2.TPMRC(binary.BigEndian.Uint32(response[6:]))
		busy := code == tpm2.TPMRCRetry || code == tpm2.TPMRCYielded || code == tpm2.TPMRCTesting
		pause := backoff.NextBackOff()
		if !busy || time.Until(c.deadline) < 2*pause {
			return response, nil
		}
		time.Sleep(pause)
	}
}

func (c *connection) roundTrip(command []byte) ([]byte, error) {
	if _, err := c.stream.Write(command); err != nil {
		return nil, err
	}
	// Older kernels drop the part of a response that the first read leaves.
	response := make([]byte, maxMessage)
	n, err := io.ReadAtLeast(c.stream, response, headerSize)
	if err != nil {
		return nil, err
	}
	if binary.BigEndian.Uint16(response) == tagTPM12 {
		return nil, errTPM12
	}
	size := binary.BigEndian.Uint32(response[2:])
	if size < uint32(n) || size > maxMessage {
		return nil, fmt.Errorf("the answer is not a TPM's: it claims to have %d bytes", size)
	}
	_, err = io.ReadFull(c.stream, response[n:size])
	return response[:size], err
}
