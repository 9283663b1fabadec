package daemon

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spirelet/spirelet/pkg/workload"
)

func TestPushesThatComeTogetherAreOneUpdateButNoBreakIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pushes, updates := make(chan workload.Update), make(chan workload.Update, 10)
		go coalesce(t.Context(), pushes, updates)
		svids := func(n int) workload.Update { return workload.Update{Credentials: make([]*workload.Credential, n)} }
		for _, together := range [][]workload.Update{{svids(1), svids(2), svids(3)}, {svids(4), {Err: errors.New("broke")}, svids(5)}} {
			for _, push := range together {
				pushes <- push
				time.Sleep(pushGap / 4)
			}
			time.Sleep(2 * pushGap)
		}
		var got []string
		for len(updates) > 0 {
			update := <-updates
			got = append(got, fmt.Sprint(len(update.Credentials), update.Err))
		}
		if want := "[3 <nil> 4 <nil> 0 broke 5 <nil>]"; fmt.Sprint(got) != want {
			t.Errorf("got %v, want %s", got, want)
		}
	})
}
