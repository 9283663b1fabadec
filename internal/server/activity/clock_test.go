package activity

import (
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestTheLastOutcomeCountsThoughTheClockWasAheadAtTheOneBefore(t *testing.T) {
	candidate := admit.Candidate{Facts: verify.Facts{Machine: machine(1)}}
	granted, refused := admit.Decision{Node: "n1"}, admit.Decision{Node: "n1", Refusal: &attest.Refusal{Code: "code"}}
	for _, decisions := range [][2]admit.Decision{{granted, refused}, {refused, granted}} {
		l, now := NewLog("", nil), time.Now()
		l.Note(now.AddDate(0, 0, 60), candidate, decisions[0])
		l.Note(now, candidate, decisions[1])
		if record := l.named[machine(1)]; record.Refused() != (decisions[1].Refusal != nil) || record.Attested.After(now) {
			t.Errorf("got %+v", record)
		}
	}
}
