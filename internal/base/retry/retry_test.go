package retry_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/internal/base/retry"
)

func take(b *retry.Backoff, n int) (waits []time.Duration) {
	for range n {
		waits = append(waits, b.NextBackOff())
	}
	return waits
}

func TestWaitsGrowToTheirBoundAndStartAgainAfterAReset(t *testing.T) {
	b := retry.Backoff{First: 10, Max: 50}
	for range 2 {
		if got := take(&b, 5); !slices.Equal(got, []time.Duration{10, 20, 40, 50, 50}) {
			t.Errorf("got %v", got)
		}
		b.Reset()
	}
	take(&b, 5)
	if b.Max = 15; b.NextBackOff() != 15 {
		t.Error("a lowered bound does not hold for the next wait")
	}
	if b.Max = 100; b.NextBackOff() != 30 {
		t.Error("the waits do not grow as soon as the bound is raised")
	}
}

func TestJitterOnlyShortensAWait(t *testing.T) {
	b := retry.Backoff{First: time.Second, Max: time.Second, Jitter: 0.25}
	waits := take(&b, 1000)
	if least, most := slices.Min(waits), slices.Max(waits); least < 750*time.Millisecond || most > time.Second || least == most {
		t.Errorf("the waits range from %s to %s", least, most)
	}
}

func TestPollEndsOnSuccessAPermanentErrorOrItsContext(t *testing.T) {
	passing, lasting := errors.New("passing"), errors.New("lasting")
	for name, c := range map[string]struct {
		third, want error
		took        time.Duration
	}{
		"success":   {nil, nil, 2 * time.Minute},
		"permanent": {retry.Permanent(lasting), lasting, 2 * time.Minute},
		"context":   {passing, passing, time.Hour + time.Second}, // beyond the library's default limit
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour+time.Second)
			defer cancel()
			start, tries := time.Now(), 0
			err := retry.Poll(ctx, retry.Every(time.Minute), func() error {
				if tries++; tries == 3 {
					return c.third
				}
				return passing
			})
			if took := time.Since(start); !errors.Is(err, c.want) || took != c.took {
				t.Errorf("%s: got %v after %s", name, err, took)
			}
		})
	}
}
