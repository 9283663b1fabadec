package lab

import (
	"context"
	"slices"
	"strings"
	"time"
)

// keptLogs has a hard link to every log of a container in kube-system. The
// kubelet deletes those of earlier runs, and tests count lines over all.
const keptLogs = "/var/log/kept"

// ContainerLog returns the lines with text that every run of a container in
// kube-system has logged on the host since a time. Each begins with its time.
func (h Host) ContainerLog(ctx context.Context, container string, since time.Time, text string) ([]string, error) {
	return h.readKeptLogs(ctx, container, since, "--fixed-strings", "--regexp", text)
}

// ContainerStarts returns the first line of each run of a container in kube-system that began since a time.
func (h Host) ContainerStarts(ctx context.Context, container string, since time.Time) ([]string, error) {
	return h.readKeptLogs(ctx, container, since, "--max-count=1", "--regexp", "")
}

func (h Host) readKeptLogs(ctx context.Context, container string, since time.Time, grepArgs ...string) ([]string, error) {
	// grep exits with 1 if no line matches, and with 2 if there is no such log.
	const script = `grep --no-filename --text "$@" ` + keptLogs + `/*_"$0"_* || [ $? = 1 ]`
	out, err := h.Run(ctx, append([]string{"bash", "-c", script, container}, grepArgs...)...)
	var lines []string
	for line := range strings.Lines(out) {
		stamp, _, _ := strings.Cut(line, " ")
		// A power cut can leave a line without its time, and that one is kept.
		if at, err := time.Parse(time.RFC3339Nano, stamp); err != nil || !at.Before(since) {
			lines = append(lines, strings.TrimSpace(line))
		}
	}
	slices.Sort(lines)
	return lines, err
}
