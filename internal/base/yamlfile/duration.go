package yamlfile

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

// Duration is a time.Duration that also knows days. It is a pflag.Value, so a
// lifetime is spelt the same way in a file and on a command line.
type Duration time.Duration

var (
	bareNumber  = regexp.MustCompile(`^[0-9.]+$`)
	leadingDays = regexp.MustCompile(`^([0-9]{1,4}(?:\.[0-9]+)?)d(.*)$`)
)

// ParseDuration reads a positive duration such as 90s, 15m, 168h, 7d or 1d12h.
func ParseDuration(s string) (Duration, error) {
	if bareNumber.MatchString(s) {
		return 0, fmt.Errorf("%q needs a unit: write %[2]ss, %[2]sm, %[2]sh or %[2]sd", s, s)
	}
	invalid := fmt.Errorf("%q is not a duration such as 90s, 15m, 36h or 7d", s)
	var total time.Duration
	rest := s
	if m := leadingDays.FindStringSubmatch(s); m != nil {
		days, err := strconv.ParseFloat(m[1], 64)
		if err != nil {
			return 0, invalid
		}
		total, rest = time.Duration(days*float64(day)), m[2]
	}
	if rest != "" {
		d, err := time.ParseDuration(rest)
		if err != nil || d < 0 {
			return 0, invalid
		}
		total += d
	}
	if total <= 0 {
		return 0, invalid
	}
	return Duration(total), nil
}

// String writes d in the shortest form that ParseDuration reads back.
func (d Duration) String() string {
	days, rest := time.Duration(d)/day, time.Duration(d)%day
	text := rest.String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	if strings.HasSuffix(text, "h0m") {
		text = strings.TrimSuffix(text, "0m")
	}
	switch {
	case days <= 0:
		return text
	case rest == 0:
		return fmt.Sprintf("%dd", days)
	default:
		return fmt.Sprintf("%dd%s", days, text)
	}
}

// Set implements pflag.Value.
func (d *Duration) Set(s string) error {
	parsed, err := ParseDuration(s)
	if err != nil {
		return err
	}
	*d = parsed
	return nil
}

// Type implements pflag.Value.
func (*Duration) Type() string { return "duration" }
