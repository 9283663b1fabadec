package server

import (
	"fmt"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
)

// runAtTerminal is CombinedOutput with a terminal for the input, at which this has been typed.
func runAtTerminal(cmd *exec.Cmd, typed string) ([]byte, error) {
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer keyboard.Close()
	if err := unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0); err != nil {
		return nil, err
	}
	number, err := unix.IoctlGetUint32(int(keyboard.Fd()), unix.TIOCGPTN)
	if err != nil {
		return nil, err
	}
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer terminal.Close()
	if _, err := keyboard.WriteString(typed); err != nil {
		return nil, err
	}
	cmd.Stdin = terminal
	return cmd.CombinedOutput()
}
