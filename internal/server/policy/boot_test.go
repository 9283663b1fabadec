package policy

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/spirelet/spirelet/internal/server/verify"
)

func pcr(seed string) PCRValue { return PCRValue(digest(seed)) }

// quote returns PCRs 0 to 15, of which only the given ones were extended.
func quote(values PCRSet) verify.Boot {
	pcrs := map[int][]byte{}
	for i := range lastBootPCR + 1 {
		value := values[i]
		pcrs[i] = value[:]
	}
	return verify.Boot{Bank: Bank, PCRs: pcrs}
}

var oldAndNew = &BootProfile{Name: "p", Sets: []PCRSet{
	{0: pcr("old firmware"), 7: pcr("old keys")},
	{0: pcr("new firmware"), 7: pcr("new keys")},
}}

func TestEveryWholeSetOfAProfileIsAccepted(t *testing.T) {
	for _, set := range oldAndNew.Sets {
		if err := oldAndNew.Judge(quote(set)); err != nil {
			t.Error(err)
		}
	}
}

func TestValuesFromTwoSetsDoNotAddUp(t *testing.T) {
	err := oldAndNew.Judge(quote(PCRSet{0: pcr("old firmware"), 7: pcr("new keys")}))
	if _, ok := errors.AsType[*BootMismatch](err); !ok {
		t.Errorf("got %v", err)
	}
}

func TestAMismatchSaysWhatWouldAcceptTheMachine(t *testing.T) {
	booted := PCRSet{0: pcr("old firmware"), 7: pcr("other keys")}
	m, ok := errors.AsType[*BootMismatch](oldAndNew.Judge(quote(booted)))
	if !ok || !slices.Equal(m.Differ, []int{7}) || !strings.HasPrefix(m.Error(), "PCR 7 is "+booted[7].String()) {
		t.Fatalf("got %v", m)
	}
	if typed, err := ParsePCRSet(m.Got.Pairs()); err != nil || !maps.Equal(typed, booted) {
		t.Errorf("its values read back as %v, %v", typed, err)
	}
}

func TestAnUnmeasuredBootIsRefusedNamingTheFirmware(t *testing.T) {
	good := quote(oldAndNew.Sets[0])
	partial := quote(oldAndNew.Sets[0])
	delete(partial.PCRs, 7)
	kernelOnly := &BootProfile{Name: "k", Sets: []PCRSet{{11: pcr("kernel")}}}
	for name, err := range map[string]error{
		"the SHA-1 bank":                 oldAndNew.Judge(verify.Boot{Bank: "sha1", PCRs: good.PCRs}),
		"an all-zero bank":               oldAndNew.Judge(quote(nil)),
		"one all-zero PCR":               oldAndNew.Judge(quote(PCRSet{0: pcr("old firmware")})),
		"a PCR that was not quoted":      oldAndNew.Judge(partial),
		"a bank that software filled in": kernelOnly.Judge(quote(kernelOnly.Sets[0])),
	} {
		if !errors.Is(err, errFirmware) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestOnlyANodeWithAProfileIsJudged(t *testing.T) {
	p := &Policy{BootProfiles: map[string]*BootProfile{"p": oldAndNew}}
	for profile, accepted := range map[string]bool{"": true, "p": false, "gone": false} {
		if err := p.Judge(Node{BootProfile: profile}, verify.Boot{Bank: "sha1"}); (err == nil) != accepted {
			t.Errorf("profile %q: got %v", profile, err)
		}
	}
}

func TestOnlyOnMeetsARequirementOfSecureBoot(t *testing.T) {
	for _, sets := range [][]PCRSet{nil, oldAndNew.Sets} {
		profile := &BootProfile{Name: "p", Sets: sets, RequireSecureBoot: true}
		for _, state := range []verify.SecureBootState{verify.SecureBootOn, verify.SecureBootOff, verify.SecureBootUnknown, ""} {
			boot := quote(oldAndNew.Sets[0])
			boot.SecureBoot.State = state
			err := profile.Judge(boot)
			if _, refused := errors.AsType[*SecureBootError](err); refused == (state == verify.SecureBootOn) || !refused && err != nil {
				t.Errorf("%d sets, Secure Boot %q: got %v", len(sets), state, err)
			}
		}
	}
}

func TestSecureBootMakesUpForNoWrongValueAndNoWeakBank(t *testing.T) {
	boot := quote(PCRSet{0: pcr("other firmware"), 7: pcr("old keys")})
	boot.SecureBoot.State = verify.SecureBootOn
	err := (&BootProfile{Sets: oldAndNew.Sets, RequireSecureBoot: true}).Judge(boot)
	if _, ok := errors.AsType[*BootMismatch](err); !ok {
		t.Errorf("got %v", err)
	}
	boot.Bank = "sha1"
	if err := (&BootProfile{RequireSecureBoot: true}).Judge(boot); !errors.Is(err, errFirmware) {
		t.Errorf("got %v", err)
	}
}

func TestLearningTakesThePCRsOfTheProfileAndNeverAnEmptyOne(t *testing.T) {
	p := &Policy{BootProfiles: map[string]*BootProfile{"p": oldAndNew}}
	boot := quote(PCRSet{0: pcr("a"), 4: pcr("b"), 7: pcr("c")})
	for _, c := range []struct {
		profile string
		pcrs    []int
		want    PCRSet
	}{
		{"new", nil, PCRSet{7: pcr("c")}},
		{"p", nil, PCRSet{0: pcr("a"), 7: pcr("c")}},
		{"p", []int{4}, PCRSet{4: pcr("b")}},
		{"p", []int{7, 11}, nil},
		{"p", []int{10}, nil},
		{"p", []int{-1}, nil},
	} {
		if got, err := p.Learn(c.profile, c.pcrs, boot); !maps.Equal(got, c.want) || (err != nil) != (c.want == nil) {
			t.Errorf("%s %v: got %v, %v", c.profile, c.pcrs, got, err)
		}
	}
	if _, err := p.Learn("new", []int{11}, quote(PCRSet{11: pcr("software")})); !errors.Is(err, errFirmware) {
		t.Errorf("from a bank that the firmware left alone: got %v", err)
	}
}
