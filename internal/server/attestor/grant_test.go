package attestor

import (
	"encoding/json"
	"strconv"
	"testing"

	"github.com/spirelet/spirelet/internal/protocol/wire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/pkg/attest"
)

func TestTheGrantedPollGrowsWithTheFleetAndDoesNotFallWithIt(t *testing.T) {
	for _, c := range []struct {
		inPolicy, attested int
		want               int64
	}{{1, 0, 5}, {500, 500, 5}, {501, 0, 30}, {0, 501, 30}, {2000, 2000, 30}, {2001, 0, 180}, {0, 2001, 180}} {
		a, _, _ := attestorWithStore(t)
		for i := range c.attested {
			a.activity.Recognise(fakeMachine(strconv.Itoa(i)), "node", strconv.Itoa(i))
		}
		for i := range c.attested {
			a.activity.Forget(fakeMachine(strconv.Itoa(i)))
		}
		p := &policy.Policy{Cluster: a.policy.Current().Cluster, Nodes: make([]policy.Node, c.inPolicy)}
		text, err := a.encodeGrant(t.Context(), p, wire.Hello{}, fakeMachine("node"), admit.Decision{})
		var grant attest.Grant
		if err == nil {
			err = json.Unmarshal(text, &grant)
		}
		if err != nil || grant.PollSeconds != c.want {
			t.Errorf("%+v: got %d s, %v", c, grant.PollSeconds, err)
		}
	}
}
