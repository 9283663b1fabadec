package gcp

import (
	"context"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
)

// disk is a zonal disk, in the API's format.
type disk struct {
	Name    string    `json:"name"`
	Created time.Time `json:"creationTimestamp"`
	// Image is empty for a copy of a snapshot or a disk, which may be of this very node.
	Image string `json:"sourceImageId"`
}

// bootDisk returns the name of the boot disk, or "" if that is not in the instance's zone.
func (r resource) bootDisk(at place) string {
	for _, attached := range r.Disks {
		if _, name, _ := strings.Cut(attached.Source, "/"+at.zonePath()+"/disks/"); attached.Boot && nameForm.MatchString(name) {
			return name
		}
	}
	return ""
}

// addBootDisks finds out when the boot disks of one zone's instances were made.
// Only a recreated instance needs that, so the others join without the permission.
func (c *compute) addBootDisks(ctx context.Context, at place, instances []*resource) error {
	owners := map[string]*resource{}
	for _, instance := range instances {
		if name := instance.bootDisk(at); name != "" {
			owners[name] = instance
		}
	}
	if len(owners) == 0 {
		return nil
	}
	disks, err := pages[disk](ctx, c, http.MethodGet, at.zonePath()+"/disks", url.Values{
		"filter": {`(name = "` + strings.Join(slices.Sorted(maps.Keys(owners)), `") OR (name = "`) + `")`},
		"fields": {"nextPageToken,items(name,creationTimestamp,sourceImageId)"},
	})
	if isForbidden(err) {
		for _, owner := range owners {
			owner.diskHidden = true
		}
		return nil
	}
	for _, d := range disks.Items {
		if owner := owners[d.Name]; owner != nil && d.Image != "" {
			owner.imaged = d.Created.UTC()
		}
	}
	return err
}
