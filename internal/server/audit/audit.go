// Package audit records who enrolled, revoked or readmitted a machine, and similar changes.
// The server, the sync and the commands all append to one file on the server's host.
package audit

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
)

const (
	// File has one JSON object on each line.
	File = layout.ServerStateDir + "/audit.log"
	// At maxSize it is renamed to File.1, over the last one.
	maxSize   = 64 << 20
	maxReason = 1000
)

// Event is one change.
type Event struct {
	// Action is a stable word, such as "revoked".
	Action string
	Node   string
	// Machine is zero if the event is about a name, or about the cluster.
	Machine identity.Machine
	// By is who asked, and Reason why.
	By, Reason string
}

// Line is an Event as it is stored. Its JSON is stable.
type Line struct {
	Time    time.Time `json:"time"`
	Action  string    `json:"action"`
	Node    string    `json:"node,omitempty"`
	Machine string    `json:"machine,omitempty"`
	By      string    `json:"by"`
	Reason  string    `json:"reason,omitempty"`
}

// Write records events. A full disk must not stop a revocation, so if it cannot write the file, it writes to standard error.
func Write(root layout.Root, events ...Event) {
	var text bytes.Buffer
	for _, e := range events {
		line := Line{Time: time.Now().UTC(), Action: e.Action, Node: e.Node, By: e.By, Reason: fmt.Sprintf("%.*s", maxReason, e.Reason)}
		if e.Machine != (identity.Machine{}) {
			line.Machine = e.Machine.String()
		}
		_ = json.NewEncoder(&text).Encode(line) // no field can fail
	}
	if text.Len() == 0 {
		return
	}
	if err := appendTo(root.Path(File), text.Bytes()); err != nil {
		fmt.Fprintf(os.Stderr, "warning: the audit log was not written: %v\n%s", err, &text)
	}
}

func appendTo(path string, text []byte) error {
	// The folder may belong to SPIRE's user, whose link root must not follow.
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(text); err != nil {
		return err
	}
	if err := errors.Join(file.Sync(), atomicfile.GiveToFolderOwner(path)); err != nil {
		return err
	}
	if info, err := os.Stat(path); err != nil || info.Size() < maxSize {
		return err
	}
	return os.Rename(path, path+".1")
}

// Operator names who runs this command. The kernel's login UID stays the same through sudo and su.
func Operator() string {
	const unset = "4294967295"
	login, _ := os.ReadFile("/proc/self/loginuid") // absent in a kernel without auditing
	uid := strings.TrimSpace(string(login))
	if uid == "" || uid == unset {
		uid = cmp.Or(os.Getenv("SUDO_UID"), strconv.Itoa(os.Getuid()))
	}
	if account, err := user.LookupId(uid); err == nil {
		return fmt.Sprintf("%s (uid %s)", account.Username, uid)
	}
	return "uid " + uid
}
