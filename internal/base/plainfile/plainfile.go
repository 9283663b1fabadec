// Package plainfile reads files whose names come from another program's settings.
// Such a name may be that of a pipe, a device or a file without end.
package plainfile

import (
	"fmt"
	"io"
	"os"
	"syscall"
)

// MaxSize is ample for certificates and settings, and is the most that a Secret holds.
const MaxSize = 1 << 20

// Flags open a file without waiting for the writer of a pipe.
const Flags = os.O_RDONLY | syscall.O_NONBLOCK | syscall.O_NOCTTY

// Read returns the content of a plain file of at most MaxSize bytes.
func Read(path string) ([]byte, error) {
	file, err := os.OpenFile(path, Flags, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := ReadOpen(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return data, nil
}

// ReadOpen is Read for a file that was opened with Flags.
func ReadOpen(file *os.File) ([]byte, error) {
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > MaxSize {
		return nil, fmt.Errorf("it is not a plain file of at most %d bytes", MaxSize)
	}
	return io.ReadAll(io.LimitReader(file, MaxSize))
}
