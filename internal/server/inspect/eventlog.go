package inspect

import (
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/spirelet/spirelet/internal/protocol/tpmwire"
	"github.com/spirelet/spirelet/internal/server/verify"
	"github.com/spirelet/spirelet/internal/server/verify/eventlog"
)

// EventLog is what replaying a log yields.
type EventLog struct {
	SecureBoot verify.SecureBoot `json:"secureBoot"`
	// PCRs are those that the log has events of, the best bank first.
	PCRs []PCR `json:"pcrs"`
}

// PCR is a register's value after the log's events.
type PCR struct {
	Bank   tpmwire.Bank `json:"bank"`
	Index  int          `json:"index"`
	Events int          `json:"events"`
	Value  string       `json:"value"`
	// Matches is absent if no value was given to compare with.
	Matches *bool `json:"matches,omitempty"`
}

func (in *inspection) eventLog() error {
	log, err := eventlog.Parse(in.data)
	if err != nil && eventlog.HasHeader(in.data) {
		return err
	} else if err != nil {
		return errOtherKind
	}
	report := &EventLog{}
	for _, bank := range log.Banks() {
		report.PCRs = append(report.PCRs, in.replay(log, bank)...)
	}
	// A SHA-1 log has no header, so a run of zeros parses as one.
	if !eventlog.HasHeader(in.data) && !slices.ContainsFunc(report.PCRs, func(pcr PCR) bool { return pcr.Index > 0 }) {
		return errOtherKind
	} else if len(report.PCRs) == 0 {
		return errors.New("the event log has no event of a SHA-256, SHA-384 or SHA-1 PCR")
	}

	bank := report.PCRs[0].Bank
	pcr7, given := in.pcrs[bank][eventlog.SecureBootPCR]
	if !given {
		pcr7 = log.Replay(bank)[eventlog.SecureBootPCR].Value
		note(&in.NotVerified, "Secure Boot, which is only what the log says: no %s value of PCR 7 was given with --pcrs", bank)
	}
	report.SecureBoot = log.SecureBoot(bank, pcr7)
	if in.pcrs != nil && !slices.ContainsFunc(report.PCRs, func(pcr PCR) bool { return pcr.Matches != nil }) {
		note(&in.Problems, "none of the given values is of a PCR that the log has events of")
	}
	note(&in.NotVerified, "that a TPM holds these values: anyone can write a log")
	in.Kind, in.EventLog = KindEventLog, report
	return nil
}

func (in *inspection) replay(log *eventlog.Log, bank tpmwire.Bank) []PCR {
	var pcrs []PCR
	var matching, differing, unlogged []int
	replayed, given := log.Replay(bank), in.pcrs[bank]
	for _, i := range slices.Sorted(maps.Keys(replayed)) {
		pcr := PCR{Bank: bank, Index: i, Events: replayed[i].Events, Value: hex.EncodeToString(replayed[i].Value)}
		if value, ok := given[i]; ok {
			if pcr.Matches = new(log.Explains(bank, i, value)); *pcr.Matches {
				matching = append(matching, i)
			} else {
				differing = append(differing, i)
			}
		}
		pcrs = append(pcrs, pcr)
	}
	for _, i := range slices.Sorted(maps.Keys(given)) {
		if replayed[i].Events == 0 {
			unlogged = append(unlogged, i)
		}
	}
	if matching != nil {
		note(&in.Verified, "the log leads to the given values of the %s PCRs %v", bank, matching)
	}
	if unlogged != nil {
		note(&in.NotVerified, "the given values of the %s PCRs %v, of which the log has no event", bank, unlogged)
	}
	if differing != nil {
		note(&in.Problems, "the log does not lead to the given values of the %s PCRs %v", bank, differing)
	}
	return pcrs
}

func (l *EventLog) print(put row) {
	put("Secure Boot", "%s", l.SecureBoot)
	for _, pcr := range l.PCRs {
		differs := ""
		if pcr.Matches != nil && !*pcr.Matches {
			differs = ", not the given value"
		}
		put(fmt.Sprintf("%s PCR %d", pcr.Bank, pcr.Index), "%s (events: %d%s)", pcr.Value, pcr.Events, differs)
	}
}
