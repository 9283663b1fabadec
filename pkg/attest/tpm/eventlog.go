package tpm

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"regexp"
	"syscall"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
)

var deviceNumber = regexp.MustCompile(`^/dev/tpm(?:rm)?([0-9]+)$`)

// eventLogFile is empty for a software TPM, which the machine's firmware did not extend.
func (c Config) eventLogFile() string {
	if number := deviceNumber.FindStringSubmatch(c.Device); number != nil && c.EventLogFile == "" {
		return "/sys/kernel/security/tpm" + number[1] + "/binary_bios_measurements"
	}
	return c.EventLogFile
}

// eventLog returns nil if there is none to send. Whether that matters is for
// the server's policy to say.
func (p *Prover) eventLog() []byte {
	log, err := readAtMost(p.config.eventLogFile(), tpmwire.MaxEventLog)
	if err != nil && (p.config.EventLogFile != "" || !errors.Is(err, fs.ErrNotExist)) {
		slog.Warn("attesting without the firmware's event log", "error", err)
	}
	return log
}

// readAtMost ignores the file's size, which securityfs gives as zero.
func readAtMost(path string, limit int64) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // reading a pipe must not block while the TPM is locked
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data, err := io.ReadAll(io.LimitReader(file, limit+1))
	if err != nil {
		return nil, err
	}
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("%s holds more than %d bytes", path, limit)
	}
	return data, nil
}
