package initcluster

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/cli"
	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/node/subprocess"
)

const (
	kubeadmProgram = "kubeadm"
	serverProgram  = "spirelet-server"
)

// findServer prefers the program that was installed together with this one.
func findServer() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), serverProgram)); err == nil {
		return path, nil
	}
	path, err := exec.LookPath(serverProgram)
	return path, hint.Wrap(err, "install the spirelet-server package on this host. With a server elsewhere it starts nothing here, and only sets up the cluster")
}

// run runs a program to its end, in the shell's environment.
func (m *maker) run(ctx context.Context, stdout, stderr io.Writer, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdout, cmd.Stderr = stdout, stderr
	// Without this, a dry run of kubeadm leaves a folder in /etc/kubernetes.
	cmd.Env = append(slices.Clip(m.environment), "KUBEADM_INIT_DRYRUN_DIR="+m.workDir)
	err := subprocess.Run(cmd)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", filepath.Base(program), args[0], err)
	}
	return nil
}

// show runs a program, and shows all that it prints.
func (m *maker) show(ctx context.Context, program string, args ...string) error {
	out := &indented{w: m.out}
	defer out.flush()
	return m.run(ctx, out, out, program, args...)
}

// capture runs a program, and returns its standard output. Of its standard error it shows only the warnings, each once:
// the rest is advice for an operator who runs the steps by hand.
func (m *maker) capture(ctx context.Context, program string, args ...string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	err := m.run(ctx, &stdout, &stderr, program, args...)
	var cause, advice string
	for line := range strings.Lines(stderr.String()) {
		label, text, _ := strings.Cut(strings.TrimSpace(line), ": ")
		switch label {
		case "warning", "note":
			m.warn("%s", text)
		case "hint":
			advice = text
		case serverProgram:
			cause += "\n" + text
		default:
			cause += "\n" + strings.TrimSpace(line)
		}
	}
	if err != nil {
		return nil, hint.Wrap(fmt.Errorf("%w%s", err, strings.ReplaceAll(cause, m.workDir+"/", "")), "%s", advice)
	}
	return stdout.Bytes(), nil
}

// spirelet runs one of this program's own commands, and shows what it prints.
func (m *maker) spirelet(ctx context.Context, args ...string) error {
	out := &indented{w: m.out}
	defer out.flush()
	return m.Spirelet(ctx, out, args...)
}

// indented sets a step's output off from the steps' own lines.
type indented struct {
	w    io.Writer
	rest []byte
}

func (i *indented) Write(data []byte) (int, error) {
	i.rest = append(i.rest, data...)
	for {
		line, rest, whole := bytes.Cut(i.rest, []byte("\n"))
		if !whole {
			return len(data), nil
		}
		text := subprocess.StripColours(string(line))
		fmt.Fprintln(i.w, "    "+cli.Printable(strings.ReplaceAll(text, "\t", "  ")))
		i.rest = rest
	}
}

func (i *indented) flush() {
	if len(i.rest) > 0 {
		fmt.Fprintln(i)
	}
}
