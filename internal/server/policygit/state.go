package policygit

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/diagnosis"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/versioned"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const (
	stateVersion = 1
	// staleAfter is well above the timer's minute and a fetch's timeout.
	staleAfter = 10 * time.Minute
)

// State is what a server follows, and how far it has come.
type State struct {
	Version int `json:"version"`
	Source
	// Applied is the last commit that was applied in full.
	Applied string `json:"applied,omitempty"`
	// Unfinished is set from before a policy is applied until SPIRE's entries agree with it.
	Unfinished bool `json:"unfinished,omitempty"`
	// Pulled is when the last pull ended, and Problem why it failed.
	Pulled  time.Time `json:"pulled,omitzero"`
	Problem string    `json:"problem,omitempty"`
	Remedy  string    `json:"remedy,omitempty"`
}

// ErrNotFollowing means that the server's policy is its own.
var ErrNotFollowing = errors.New("this server follows no Git repository")

// ReadState returns the state of the server on this host, or ErrNotFollowing.
func ReadState(root layout.Root) (State, error) {
	state, err := versioned.Read[State](root.Path(layout.PolicyGitStateFile), stateVersion)
	if errors.Is(err, fs.ErrNotExist) {
		return state, ErrNotFollowing
	}
	return state, err
}

func (s State) save(root layout.Root) error {
	s.Version = stateVersion
	return versioned.Write(root.Path(layout.PolicyGitStateFile), s)
}

// lock lets one process at a time use the state and the cache.
func lock(root layout.Root) (*yamlfile.Locked, error) {
	return yamlfile.Lock(root.Path(layout.PolicyGitStateFile))
}

// Unfollow leaves the server with the policy that it has.
func Unfollow(root layout.Root) error {
	if _, err := ReadState(root); errors.Is(err, ErrNotFollowing) {
		return nil
	} else if errors.Is(err, versioned.ErrNewer) {
		return err
	}
	locked, err := lock(root)
	if err != nil {
		return err
	}
	defer locked.Unlock()
	if err := atomicfile.Remove(root.Path(layout.PolicyGitStateFile)); err != nil {
		return err
	}
	return os.RemoveAll(root.Path(layout.PolicyGitDir))
}

// CheckEditable refuses a command that would edit the policy of a server that follows Git.
func CheckEditable(root layout.Root) error {
	state, err := ReadState(root)
	if errors.Is(err, ErrNotFollowing) {
		return nil
	} else if err != nil {
		return err
	}
	return hint.Wrap(fmt.Errorf("this server's policy is %s, so nothing was changed", state.Source),
		"add --print, and commit what it prints; docs/how-to/git.md says what to do while Git is down")
}

// Check is the server's health check for its pulls. No fault of theirs stops a node, so it only warns.
func Check(root layout.Root, now time.Time) diagnosis.Result {
	switch state, err := ReadState(root); {
	case errors.Is(err, ErrNotFollowing):
		return diagnosis.Skipped.Because("%v", err)
	case err != nil:
		return diagnosis.Warning.Because("%v", err).WithRemedy("run `spirelet-server policy follow` again")
	case now.Sub(state.Pulled).Abs() > staleAfter:
		return diagnosis.Warning.Because("no pull has ended in the last %v", yamlfile.Duration(staleAfter)).
			WithRemedy("see `journalctl -u %s`, and run: systemctl enable --now %s", layout.PolicyPullUnit, layout.PolicyPullTimer)
	case state.Problem != "":
		return diagnosis.Warning.Because("%s", state.Problem).WithRemedy("%s", state.Remedy)
	default:
		return diagnosis.OK.Because("the policy is %s, at commit %.12s", state.Source, state.Applied)
	}
}
