package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const (
	defaultReloadTimeout = 30 * time.Second
	longestReloadTimeout = 10 * time.Minute
)

// Reload tells a program that its output has changed. It has exactly one of
// Unit, Process and Command.
type Reload struct {
	// Unit gets Signal if there is one, and is otherwise reloaded or restarted.
	Unit string
	// Process is the name of a program that has no unit. It gets Signal.
	Process string
	Signal  syscall.Signal
	Command []string
	Timeout time.Duration
	// Spread is the longest random wait before the action.
	Spread time.Duration
	// OnlyCA reloads only for a new CA, for a program that notices a new certificate by itself.
	OnlyCA bool
}

func readReload(dst **Reload) yamlfile.Reader {
	return func(v yamlfile.Value) error {
		var r Reload
		var when string
		var spread yamlfile.Duration
		timeout := yamlfile.Duration(defaultReloadTimeout)
		err := v.Read(yamlfile.Fields{
			"unit":    yamlfile.Scalar(&r.Unit, parseUnit),
			"process": yamlfile.Scalar(&r.Process, parseItemName),
			"signal":  yamlfile.Scalar(&r.Signal, parseSignal),
			"command": readCommand(&r.Command),
			"timeout": yamlfile.Scalar(&timeout, yamlfile.ParseDuration),
			"spread":  yamlfile.Scalar(&spread, yamlfile.ParseDuration),
			"when":    yamlfile.Scalar(&when, yamlfile.OneOf("any", "ca")),
		})
		if err != nil {
			return err
		}
		r.Timeout, r.Spread, r.OnlyCA, *dst = time.Duration(timeout), time.Duration(spread), when == "ca", &r
		return r.check()
	}
}

func (r Reload) check() error {
	targets := 0
	for _, given := range []bool{r.Unit != "", r.Process != "", r.Command != nil} {
		if given {
			targets++
		}
	}
	switch {
	case targets != 1:
		return errors.New("it needs exactly one of unit, process and command")
	case r.Process != "" && r.Signal == 0:
		return errors.New("a process needs a signal")
	case r.Command != nil && r.Signal != 0:
		return errors.New("a signal goes to a unit or a process, not to a command")
	case r.Timeout > longestReloadTimeout:
		return fmt.Errorf("the timeout is at most %s", yamlfile.Duration(longestReloadTimeout))
	}
	return nil
}

func readCommand(dst *[]string) yamlfile.Reader {
	return func(v yamlfile.Value) error {
		err := yamlfile.List(dst, func(word string) (string, error) {
			if strings.ContainsRune(word, 0) {
				return "", errors.New("an argument cannot hold a NUL")
			}
			return word, nil
		})(v)
		if err != nil {
			return err
		}
		if words := *dst; len(words) == 0 || !filepath.IsAbs(words[0]) || len(words) == 1 && strings.Contains(words[0], " ") {
			return errors.New("no shell runs it, so give a list that starts with an absolute path, such as [/usr/sbin/nginx, -s, reload]")
		}
		return nil
	}
}

var unitName = regexp.MustCompile(`^\w[-:.@\\\w]*$`)

func parseUnit(s string) (string, error) {
	if len(s) > 241 || !unitName.MatchString(s) {
		return "", fmt.Errorf("%.80q is not the name of a service", s)
	}
	unit := strings.TrimSuffix(s, ".service") + ".service"
	if unit == layout.DaemonUnit || unit == layout.AgentUnit {
		return "", fmt.Errorf("a restart of %s would change the output again, for ever", unit)
	}
	return unit, nil
}

func parseSignal(s string) (syscall.Signal, error) {
	signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(s), "SIG"))
	if signal == 0 {
		return 0, fmt.Errorf("%.80q is not a signal such as HUP, USR1 or TERM", s)
	}
	return signal, nil
}
