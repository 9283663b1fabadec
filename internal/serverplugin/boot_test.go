package serverplugin

import (
	"fmt"
	"testing"

	"github.com/spirelet/spirelet/internal/admit"
	"github.com/spirelet/spirelet/internal/eventlogtest"
	"github.com/spirelet/spirelet/internal/policy"
	"github.com/spirelet/spirelet/internal/verify"
)

func TestTheEventLogOfAStrangerIsNotParsed(t *testing.T) {
	p, err := policy.Parse("policy", fmt.Appendf(nil, `{version: 1, cluster: {apiServer: "https://cp"}, nodes: [{name: n1, ek: "%064d", addresses: [10.0.0.1]}]}`, 1))
	if err != nil {
		t.Fatal(err)
	}
	log := eventlogtest.Boot(true, 0)
	for want, node := range map[verify.SecureBootState]policy.Node{verify.SecureBootOn: p.Nodes[0], "": {}} {
		boot := &verify.Boot{Bank: policy.Bank, PCRs: map[int][]byte{7: log.PCR(7)}, EventLog: log.Bytes()}
		readEventLog(p, admit.Candidate{Facts: verify.Facts{Machine: admit.Machine(node), Boot: boot}})
		if boot.SecureBoot.State != want {
			t.Errorf("node %q: Secure Boot is %v", node.Name, boot.SecureBoot)
		}
	}
}
