package policy

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const maxSelectors = 8

// selectorForm has what the node's SPIRE agent can find out about a caller.
var selectorForm = regexp.MustCompile(`^(` +
	`systemd:id:[\w:.@\\-]{1,200}\.(service|scope)|` +
	`unix:(uid|gid|supplementary_gid):(0|[1-9]\d{0,9})|` +
	`unix:(user|group|supplementary_group):[\w.@$-]{1,200})$`)

func parseSelector(s string) (string, error) {
	if !selectorForm.MatchString(s) {
		return "", fmt.Errorf("%.80q is not a selector such as systemd:id:backup.service, unix:uid:990 or unix:group:backup", s)
	}
	if s == "systemd:id:"+layout.DaemonUnit {
		return "", errors.New("that is spirelet's daemon: leave the selectors out, and it gets the identity")
	}
	return s, nil
}

func (i *Identity) readSelectors(v yamlfile.Value) error {
	if err := yamlfile.List(&i.Selectors, parseSelector)(v); err != nil {
		return err
	}
	slices.Sort(i.Selectors)
	i.Selectors = slices.Compact(i.Selectors)
	switch {
	case len(i.Selectors) == 0:
		return errors.New("an empty list would match every process: name a unit or a user, or leave the key out")
	case len(i.Selectors) > maxSelectors:
		return fmt.Errorf("an identity has at most %d, not %d", maxSelectors, len(i.Selectors))
	case !slices.ContainsFunc(i.Selectors, excludesRoot):
		return errors.New("these match every process of root, and spirelet's daemon among them: add systemd:id:UNIT")
	}
	return nil
}

func excludesRoot(selector string) bool {
	return !strings.HasSuffix(selector, ":0") && !strings.HasSuffix(selector, ":root")
}
