package tpm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/google/go-tpm/tpm2"

	"github.com/spirelet/spirelet/internal/base/hint"
)

// findDevice keeps commands from being written to anything but a character
// device or a socket.
func (p *Prover) findDevice() (isSocket bool, err error) {
	if p.config.Device == "" || p.config.RunDir == "" {
		return false, errors.New("the TPM's configuration needs both Device and RunDir")
	}
	info, err := os.Stat(p.config.Device)
	switch {
	case errors.Is(err, fs.ErrNotExist) && p.kernelSeesTPM12():
		return false, p.explain(errTPM12)
	case errors.Is(err, fs.ErrNotExist):
		return false, hint.Wrap(fmt.Errorf("no TPM: %w", err),
			"turn the TPM on in the firmware (it may be called PTT or fTPM), give the VM one, or start the software TPM; tpm.device or SPIRELET_TPM names another path")
	case err != nil:
		return false, p.explain(err)
	case info.Mode()&(fs.ModeCharDevice|fs.ModeSocket) == 0:
		return false, hint.Wrap(fmt.Errorf("no TPM: %s is neither a character device nor a socket", p.config.Device),
			"correct tpm.device or SPIRELET_TPM")
	}
	return info.Mode()&fs.ModeSocket != 0, nil
}

// kernelSeesTPM12 tells why tpmrmN may be missing: Linux makes none for a TPM 1.2.
func (p *Prover) kernelSeesTPM12() bool {
	number, ok := strings.CutPrefix(filepath.Base(p.config.Device), "tpmrm")
	if !ok {
		return false
	}
	version, err := os.ReadFile(filepath.Join(p.sysfs, "tpm"+number, "tpm_version_major"))
	return err == nil && strings.TrimSpace(string(version)) == "1"
}

// explain names the TPM in an error, and adds the remedy if one is known.
func (p *Prover) explain(err error) error {
	if isAny(err, context.DeadlineExceeded, os.ErrDeadlineExceeded) {
		return hint.Wrap(fmt.Errorf("the TPM at %s did not answer in time: %w", p.config.Device, context.DeadlineExceeded),
			"look for TPM errors in `dmesg`; a software TPM serves one client at a time, so see whether another holds it")
	}
	err = fmt.Errorf("the TPM at %s: %w", p.config.Device, err)
	if remedy := p.remedy(err); remedy != "" && hint.Of(err) == "" {
		return hint.Wrap(err, "%s", remedy)
	}
	return err
}

func (p *Prover) remedy(err error) string {
	wrongPassword := isAny(err, tpm2.TPMRCBadAuth, tpm2.TPMRCAuthFail)
	switch {
	case errors.Is(err, errTPM12):
		return "spirelet needs a TPM 2.0; many chips can be switched in the firmware's settings, or by the vendor's update"
	case errors.Is(err, fs.ErrPermission):
		return "run as root; in a container or a sandboxed unit, allow access to " + p.config.Device
	case isAny(err, syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF):
		return "the software TPM behind this socket has stopped: start it"
	case errors.Is(err, syscall.EAGAIN):
		return "the software TPM takes no more connections: it hangs, or another client holds it"
	case isAny(err, syscall.EBUSY, tpm2.TPMRCObjectMemory, tpm2.TPMRCSessionMemory):
		return "other programs occupy the TPM; /dev/tpmrm0 lets them share it, and /dev/tpm0 does not"
	case wrongPassword && p.config.EndorsementPasswordFile == "":
		return "the endorsement hierarchy has a password: put it in a file, and name that in tpm.endorsementPasswordFile"
	case wrongPassword:
		return p.config.EndorsementPasswordFile + " (tpm.endorsementPasswordFile) does not hold the endorsement hierarchy's password"
	case errors.Is(err, tpm2.TPMRCHierarchy):
		return "turn the TPM's endorsement hierarchy on in the firmware's settings"
	case errors.Is(err, tpm2.TPMRCInitialize):
		return "nothing has started the TPM; give swtpm `--flags not-need-init,startup-clear`"
	case errors.Is(err, tpm2.TPMRCFailure):
		return "the TPM is in failure mode: power the machine off and on"
	}
	return ""
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}
