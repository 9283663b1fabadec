package instance

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/spirelet/spirelet/internal/server/cloud"
)

// walledOff cannot describe the instance "a".
type walledOff struct{ cloud.Provider }

func (walledOff) Limits() cloud.Limits { return cloud.Limits{Batch: 1, Interval: time.Millisecond} }

func (walledOff) Describe(_ context.Context, ids []cloud.ID) (map[cloud.ID]cloud.Instance, error) {
	if ids[0] == "a" {
		return nil, errors.New("403")
	}
	return map[cloud.ID]cloud.Instance{ids[0]: {State: cloud.Gone}}, nil
}

func TestOneInstanceOutOfReachHidesNoOther(t *testing.T) {
	got, err := newDirectory(walledOff{}).AskAll(t.Context(), []cloud.ID{"a", "b", "c"}, true)
	if _, answered := got["a"]; answered || len(got) != 2 || err == nil {
		t.Errorf("got %v, %v", got, err)
	}
}
