package policy

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

var errEmptySet = errors.New("a set with no PCR would accept every boot")

var profileName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)

// ParseProfileName reads the name of a boot profile.
func ParseProfileName(s string) (string, error) {
	if !profileName.MatchString(s) {
		return "", fmt.Errorf("%.80q is not the name of a boot profile: use up to 63 letters, digits, dots, dashes and underscores", s)
	}
	return s, nil
}

func (p *Policy) readBootProfile(key, v yamlfile.Value) error {
	profile := &BootProfile{}
	if err := yamlfile.Scalar(&profile.Name, ParseProfileName)(key); err != nil {
		return err
	}
	err := v.Read(yamlfile.Fields{
		"pcrs":              func(sets yamlfile.Value) error { return sets.Each(profile.readSet) },
		"requireSecureBoot": yamlfile.Scalar(&profile.RequireSecureBoot, yamlfile.ParseBool),
		"reportOnly":        yamlfile.Scalar(&profile.ReportOnly, yamlfile.ParseBool),
	})
	if err != nil {
		return err
	}
	// An empty list is more likely a file cut short than a wish to accept any values.
	if len(profile.Sets) == 0 && (!profile.RequireSecureBoot || v.Get("pcrs") != yamlfile.Value{}) {
		return fmt.Errorf("%q has no set of PCR values", profile.Name)
	}
	p.BootProfiles[profile.Name] = profile
	return nil
}

func (b *BootProfile) readSet(v yamlfile.Value) error {
	set := PCRSet{}
	err := v.Pairs(func(key, value yamlfile.Value) error {
		index, err := key.Text()
		if err != nil {
			return err
		}
		digits, err := value.Text()
		if err != nil {
			return err
		}
		return set.add(index, digits)
	})
	if err == nil && len(set) == 0 {
		return errEmptySet
	}
	b.Sets = append(b.Sets, set)
	return err
}

// BootChange adds a set of values to a profile, which it creates if need be.
type BootChange struct {
	Profile string
	Set     PCRSet
	// A nil setting stays as it is.
	RequireSecureBoot, ReportOnly *bool
}

// Changed returns the profile as it would be after the change.
func (p *Policy) Changed(c BootChange) (*BootProfile, error) {
	if _, err := ParseProfileName(c.Profile); err != nil {
		return nil, err
	}
	if len(c.Set) == 0 {
		return nil, errEmptySet
	}
	next := BootProfile{Name: c.Profile}
	if old := p.BootProfiles[c.Profile]; old != nil {
		next = *old
	}
	if !slices.ContainsFunc(next.Sets, func(s PCRSet) bool { return maps.Equal(s, c.Set) }) {
		next.Sets = append(slices.Clone(next.Sets), c.Set)
	}
	if c.RequireSecureBoot != nil {
		next.RequireSecureBoot = *c.RequireSecureBoot
	}
	if c.ReportOnly != nil {
		next.ReportOnly = *c.ReportOnly
	}
	return &next, nil
}

// ChangeBoot writes only what differs, so the rest keeps its formatting.
func (e *Editor) ChangeBoot(c BootChange) error {
	profile, err := e.policy.Changed(c)
	if err != nil {
		return err
	}
	var old BootProfile
	if found := e.policy.BootProfiles[c.Profile]; found != nil {
		old = *found
	}
	row := func() yamlfile.Value {
		e.changed = true
		return e.root.Ensure("bootProfiles").Ensure(c.Profile)
	}
	if profile.RequireSecureBoot != old.RequireSecureBoot {
		row().Set("requireSecureBoot", yamlfile.Bool(profile.RequireSecureBoot))
	}
	if profile.ReportOnly != old.ReportOnly {
		row().Set("reportOnly", yamlfile.Bool(profile.ReportOnly))
	}
	if len(profile.Sets) > len(old.Sets) {
		item := row().Ensure("pcrs").AppendMapping()
		for _, i := range slices.Sorted(maps.Keys(c.Set)) {
			item.SetKey(yamlfile.Int(i), yamlfile.String("sha256:"+c.Set[i].String()))
		}
	}
	next := *e.policy
	next.BootProfiles = maps.Clone(next.BootProfiles)
	next.BootProfiles[c.Profile] = profile
	e.policy = &next
	return nil
}
