package kubeconfig

import "time"

const (
	fetchTimeout = 10 * time.Second
	pollInterval = time.Minute
	// shortestRetry is the least time between planned fetches.
	shortestRetry = 250 * time.Millisecond

	// These bound the pause between fetches that failed requests ask for. Leader election gives up
	// after ten seconds by default, so the longest pause must be well below that.
	firstBackoff   = 100 * time.Millisecond
	longestBackoff = 2 * time.Second
	// resetBackoffAfter is the time without a fetch after which the pause is the shortest again.
	resetBackoffAfter = 5 * longestBackoff

	// mostJitter is the largest share of the time to a renewal that is taken off at random.
	mostJitter = 0.05
)

// nextFetch says when to ask the source again, after a fetch at now, unless a request is refused
// before then. The argument chance is a random number in [0, 1).
func nextFetch(v validity, followed bool, now time.Time, renewAt, chance float64) time.Time {
	poll := now.Add(pollInterval)
	if v.end.IsZero() {
		return poll
	}
	due := v.start.Add(time.Duration(float64(v.end.Sub(v.start)) * renewAt * (1 - mostJitter*chance)))
	switch {
	case !due.After(now) || v.expired(now):
		// The source has nothing newer yet. Ask most often around the expiry.
		return now.Add(min(max(v.end.Sub(now).Abs()/4, shortestRetry), pollInterval))
	case followed && poll.Before(due):
		return poll
	}
	return now.Add(max(due.Sub(now), shortestRetry))
}
