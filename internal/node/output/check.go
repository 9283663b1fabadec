package output

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/sink"
	"github.com/spirelet/spirelet/internal/node/state"
	"github.com/spirelet/spirelet/pkg/workload"
)

// Check tries the outputs' settings against this node, its last grant and the
// clusters, and changes nothing. Each error names its output.
func Check(ctx context.Context, root layout.Root, outputs []config.Output, granted state.State) (faults error) {
	claims := &claims{}
	for _, output := range outputs {
		if output.Err != nil {
			faults = errors.Join(faults, output.Err)
		} else if err := checkOne(ctx, root, output, granted, claims); err != nil {
			faults = errors.Join(faults, withName(output, err))
		}
	}
	return faults
}

func checkOne(ctx context.Context, root layout.Root, output config.Output, granted state.State, claims *claims) error {
	for _, role := range output.Identities() {
		if err := checkGranted(granted, role); err != nil {
			return err
		}
	}
	if err := checkSources(root, output); err != nil {
		return err
	}
	if output.Secret == nil {
		return checkFolder(root, output, claims)
	}
	installed := sink.Installed{State: granted, Credentials: map[identity.Role]*workload.Credential{}}
	if writer := output.Secret.Writer; writer != "" {
		installed.Credentials[writer], _ = sink.Read(root, writer) // grantedCredential reports a missing one
	}
	return (&secret{root: root, output: output}).checkRights(ctx, installed)
}

func checkSources(root layout.Root, output config.Output) (err error) {
	s := sources{root: root, lastGood: map[string][]byte{}}
	for _, item := range output.Items {
		for _, path := range item.CA {
			if err == nil && filepath.IsAbs(path) {
				_, err = s.readCAs(path)
			}
		}
		if err == nil && item.Source != "" {
			_, err = s.readCopy(item.Source)
		}
	}
	return err
}

// checkFolder also accepts a missing folder that `config apply` can make.
func checkFolder(root layout.Root, output config.Output, claims *claims) error {
	if _, err := accessOf(output); err != nil {
		return err
	}
	if dir, err := openFolder(root, output, false); err == nil {
		defer dir.Close()
		if err := claims.take(output, dir.Path); err != nil {
			return err
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for path := output.Folder; ; path = filepath.Dir(path) {
		if err := unix.Access(root.Path(path), unix.W_OK); err == nil {
			return nil
		} else if !errors.Is(err, fs.ErrNotExist) || path == "/" {
			return fmt.Errorf("cannot write %s: %w", path, err)
		}
	}
}
