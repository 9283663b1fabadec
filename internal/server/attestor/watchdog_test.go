package attestor

import (
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/server/policy"
)

func TestAFrozenProcessIsKilledWithinAMinuteOrAQuarterOfTheLifetime(t *testing.T) {
	const unit = 8 * time.Second
	for _, lifetime := range []time.Duration{30 * time.Second, time.Minute, 2 * time.Minute, 4 * time.Minute, policy.MaxLifetime} {
		for _, l := range []policy.Lifetimes{{Client: lifetime, Serving: policy.MaxLifetime}, {Client: policy.MaxLifetime, Serving: lifetime}} {
			if silence, timeout := freezeLimits(l, unit); silence+timeout >= min(time.Minute, lifetime/4) || silence < 2*time.Second || timeout > unit {
				t.Errorf("%+v: %v and then %v", l, silence, timeout)
			}
		}
	}
	if _, timeout := freezeLimits(policy.Lifetimes{Client: 30 * time.Second, Serving: 30 * time.Second}, 0); timeout != 0 {
		t.Errorf("a unit with no watchdog gets one of %v", timeout)
	}
}

func TestSPIREIsSilentOnlyWhileItNeitherAnswersNorWorks(t *testing.T) {
	var signs spireLiveness
	var spire heartbeat
	var cpu time.Duration
	now := time.Now()
	minute := func(cpuEachSecond time.Duration, answers int64) (silence time.Duration) {
		for range 60 {
			now, cpu = now.Add(time.Second), cpu+cpuEachSecond
			signs.count.Add(answers)
			silence = spire.silence(signs.look(cpu), now)
		}
		return silence
	}
	if idle, crowded, stuck := minute(0, 1), minute(200*time.Millisecond, 0), minute(10*time.Millisecond, 0); idle != 0 || crowded != 0 || stuck != time.Minute {
		t.Errorf("silent for %v when idle, %v in a crowd, and %v when only its timers run", idle, crowded, stuck)
	}
}
