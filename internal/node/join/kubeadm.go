package join

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/node/subprocess"
)

func findKubeadm() error {
	_, err := exec.LookPath("kubeadm")
	return hint.Wrap(err, "install kubeadm and the kubelet, as for a join with a token")
}

// runKubeadm returns what kubeadm printed, without the lines that name one of
// the expected checks. If it fails, the error holds the output.
func runKubeadm(ctx context.Context, expected []string, args ...string) (string, error) {
	return runKubeadmIn(ctx, nil, expected, args...)
}

// runKubeadm gives kubeadm the shell's environment on a control-plane host, as init does, because kubeadm copies
// the proxy variables into the manifests. The kubelet's would make this API server unlike the others.
func (j *joining) runKubeadm(ctx context.Context, expected []string, args ...string) (string, error) {
	if j.Kubeadm.ControlPlane == nil {
		return runKubeadm(ctx, expected, args...)
	}
	return runKubeadmIn(ctx, j.ShellEnvironment, expected, args...)
}

func runKubeadmIn(ctx context.Context, environment, expected []string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, "kubeadm", args...)
	var printed strings.Builder
	cmd.Env, cmd.Stdout, cmd.Stderr = environment, &printed, &printed
	err := subprocess.Run(cmd)
	output := withoutChecks(subprocess.StripColours(printed.String()), expected)
	if ctx.Err() != nil {
		return "", context.Cause(ctx)
	}
	if err != nil {
		return "", fmt.Errorf("kubeadm %s: %w\n%s", args[0], err, output)
	}
	return output, nil
}

func withoutChecks(output string, checks []string) string {
	return strings.Join(slices.DeleteFunc(slices.Collect(strings.Lines(output)), func(line string) bool {
		return slices.ContainsFunc(checks, func(check string) bool { return strings.Contains(line, "[WARNING "+check+"]") })
	}), "")
}

// preflightWarnings picks kubeadm's warnings about the machine from its output.
func preflightWarnings(output string) []string {
	var warnings []string
	for line := range strings.Lines(output) {
		rest, ok := strings.CutPrefix(strings.TrimSpace(line), "[WARNING ")
		check, text, _ := strings.Cut(rest, "]: ")
		if ok {
			warnings = append(warnings, check+": "+text)
		}
	}
	return warnings
}
