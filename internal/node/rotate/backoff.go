package rotate

import (
	"math/rand/v2"
	"time"
)

const (
	// tick is how often files are looked after. It also bounds how late we
	// notice a clock that jumped.
	tick       = 5 * time.Second
	firstRetry = time.Second
	// The longest retry is a tenth of the time that the node has left, within these bounds.
	urgentRetry  = 10 * time.Second
	leisureRetry = time.Minute
)

var jitter = rand.N[time.Duration]

// NextRetry returns the delay that follows last, and how much of it to wait.
func NextRetry(last, timeLeft time.Duration) (delay, wait time.Duration) {
	delay = min(max(2*last, firstRetry), max(min(timeLeft/10, leisureRetry), urgentRetry))
	return delay, delay - jitter(delay/2)
}

// backoff spaces out the rounds that talk to the server.
type backoff struct {
	delay time.Duration
	next  time.Time
	// again asks for one more round at once.
	again bool
}

func (b *backoff) reset() { *b = backoff{} }

func (b *backoff) due(now time.Time) bool { return !now.Before(b.next) }

// plan sets the time of the next round, after one that ended at now.
func (b *backoff) plan(now time.Time, troubled bool, timeLeft time.Duration) {
	switch {
	case b.again:
		*b = backoff{next: now}
	case troubled:
		var wait time.Duration
		b.delay, wait = NextRetry(b.delay, timeLeft)
		b.next = now.Add(wait)
	default:
		b.reset()
	}
}

func (b *backoff) wait(now time.Time) time.Duration {
	if b.next.IsZero() {
		return tick
	}
	return min(b.next.Sub(now), tick)
}
