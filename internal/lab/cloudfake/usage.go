package cloudfake

import (
	"slices"
	"time"
)

// BusiestMinute returns the most calls in any sixty seconds.
func (u Usage) BusiestMinute() (most int) {
	calls, first := slices.SortedFunc(slices.Values(u.Calls), time.Time.Compare), 0
	for last, call := range calls {
		for call.Sub(calls[first]) >= time.Minute {
			first++
		}
		most = max(most, last-first+1)
	}
	return most
}
