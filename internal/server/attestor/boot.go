package attestor

import (
	"bytes"
	"sync"

	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/admit"
	"github.com/spirelet/spirelet/internal/server/policy"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/eventlog"
)

// knownLog is the result of replaying one event log against one value of PCR 7.
// A node could send that log again, so it gains nothing by sending only its digest.
type knownLog struct {
	evidenceHash string
	digest, pcr7 []byte
	secureBoot   verify.SecureBoot
}

// knownLogs has each enrolled machine's last log. It saves sending the log, which is most of a proof.
type knownLogs struct{ byMachine sync.Map }

// of returns nothing to a caller who has only the machine's EK, which is public.
func (k *knownLogs) of(machine identity.Machine, evidenceHash string) knownLog {
	if known, ok := k.byMachine.Load(machine); ok && known.(knownLog).evidenceHash == evidenceHash {
		return known.(knownLog)
	}
	return knownLog{}
}

// readSecureBoot parses only the logs of enrolled machines, since anyone can prove some TPM.
func (a *attestor) readSecureBoot(p *policy.Policy, c caller, facts verify.Facts, withLog bool) (verify.SecureBoot, error) {
	row, enrolled := admit.Enrolled(p, facts.Machine)
	boot, pcr7 := facts.Boot, facts.Boot.PCRs[eventlog.SecureBootPCR]
	switch {
	case enrolled && !withLog && needsLog(p, row):
		return verify.SecureBoot{}, errLogNeeded
	case !enrolled, !withLog:
		return verify.SecureBoot{}, nil
	case boot.SameLog && bytes.Equal(pcr7, c.knownLog.pcr7):
		return c.knownLog.secureBoot, nil
	}
	secureBoot := eventlog.ReadSecureBoot(boot.EventLog, tpmwire.Bank(boot.Bank), pcr7)
	a.knownLogs.byMachine.Store(facts.Machine, knownLog{c.evidenceHash, tpmwire.LogDigest(boot.EventLog, boot.PCRs), pcr7, secureBoot})
	return secureBoot, nil
}

// needsLog reports whether a node that was not asked for its log must try again.
// Otherwise the missing log would count as a bad boot.
func needsLog(p *policy.Policy, row policy.Node) bool {
	profile := p.BootProfiles[row.BootProfile]
	return profile != nil && profile.RequireSecureBoot
}
