package doctor

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/spirelet/spirelet/internal/node/prover"
)

// tssAccount owns the TPM under the udev rule that distributions ship. Nobody logs in as it.
const tssAccount = "tss"

const tpmAccessRemedy = "take that access away, or accept that those users are this node: see docs/design/node.md#who-can-use-the-tpm"

// checkTPMAccess names who else can attest as this node. An attestation needs the TPM, and no file of ours.
func checkTPMAccess(_ context.Context, n *node) (string, error) {
	cfg, err := n.settings()
	if err != nil {
		return "", err
	}
	if prover.IsCloud(cfg, n.root) {
		return "", skipped(errors.New("this machine attests with its cloud identity"))
	}
	return judgeTPMAccess(readAccounts(n.root), tpmPaths(cfg.TPM.Device))
}

// tpmPaths adds the other device of the same chip: Linux has tpmN and tpmrmN.
func tpmPaths(device string) []string {
	if target, err := filepath.EvalSymlinks(device); err == nil {
		device = target
	}
	dir, name := filepath.Split(device)
	number := strings.TrimPrefix(strings.TrimPrefix(name, "tpm"), "rm")
	if _, err := strconv.Atoi(number); err != nil {
		return []string{device}
	}
	return []string{dir + "tpmrm" + number, dir + "tpm" + number}
}

func judgeTPMAccess(known accounts, paths []string) (string, error) {
	var faults findings
	seen, found := "only root can open the TPM", false
	for _, path := range paths {
		may, err := readAccess(path)
		if err != nil {
			continue // the check of the TPM reports a missing one
		}
		found = true
		users, idle := known.holders(may)
		switch {
		case may.everyone:
			faults = append(faults, fmt.Errorf("every user can open %s, and so get this node's certificates", path))
		case len(users) > 0:
			faults = append(faults, warning(fmt.Errorf("besides root, %s can open %s, and so get this node's certificates", strings.Join(users, ", "), path)))
		case idle:
			seen = "only root can open the TPM, and the system account " + tssAccount + ", which runs nothing"
		}
	}
	if !found {
		return "", skipped(errors.New("there is no TPM device"))
	}
	return seen, faults.orNil()
}

// access is who may write to a file.
type access struct {
	users, groups []uint64
	everyone      bool
}

// The tags of a POSIX ACL, as Linux stores it: a version, then a tag, permissions and an ID for each entry.
const (
	aclUser, aclOwningGroup, aclGroup = 0x02, 0x04, 0x08
	aclHead, aclEntry                 = 4, 8
	mayWrite                          = 0o2
)

func readAccess(path string) (access, error) {
	var stat syscall.Stat_t
	if err := syscall.Stat(path, &stat); err != nil {
		return access{}, err
	}
	// The owner can change the mode. With an ACL, the group's bits are the mask of its entries.
	may := access{users: []uint64{uint64(stat.Uid)}, everyone: stat.Mode&mayWrite != 0}
	if stat.Mode>>3&mayWrite == 0 {
		return may, nil
	}
	acl := make([]byte, 64<<10)
	size, err := syscall.Getxattr(path, "system.posix_acl_access", acl)
	if err != nil || size < aclHead {
		may.groups = []uint64{uint64(stat.Gid)}
		return may, nil //nolint:nilerr // it has no ACL
	}
	for entry := range slices.Chunk(acl[aclHead:size], aclEntry) {
		if len(entry) < aclEntry || binary.LittleEndian.Uint16(entry[2:])&mayWrite == 0 {
			continue
		}
		switch id := uint64(binary.LittleEndian.Uint32(entry[4:])); binary.LittleEndian.Uint16(entry) {
		case aclUser:
			may.users = append(may.users, id)
		case aclGroup:
			may.groups = append(may.groups, id)
		case aclOwningGroup:
			may.groups = append(may.groups, uint64(stat.Gid))
		}
	}
	return may, nil
}
