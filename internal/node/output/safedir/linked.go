package safedir

import (
	"os"
	"path/filepath"
	"slices"
)

// File is one of several that belong together.
type File struct {
	Name string
	Data []byte
}

// WriteLinked makes the files change at one instant, and reports whether it had
// to write. Each name is a link through "..SET" into a folder that holds one
// generation, so one rename switches them all. The links are relative, and work
// wherever the folder is mounted.
//
// Earlier generations stay until RemoveOldGenerations, because a reader may just have followed the link to one.
func (d *Dir) WriteLinked(set string, files []File, access Access) (changed bool, err error) {
	current, prefix := ".."+set, ".."+set+"."
	generation, _ := d.handle.Readlink(current) // anything else is replaced
	if !isNumbered(generation, prefix) || !d.generationHolds(generation, files, access) {
		generation = numbered(prefix)
		if err := d.writeGeneration(generation, files, access); err != nil {
			_ = d.handle.RemoveAll(generation) // or RemoveOldGenerations does
			return false, err
		}
	}
	if changed, err = d.link(current, generation); err != nil {
		return false, err
	}
	for _, file := range files {
		linked, err := d.link(file.Name, filepath.Join(current, file.Name))
		if err != nil {
			return changed, err
		}
		changed = changed || linked
	}
	return changed, nil
}

// RemoveOldGenerations deletes the generations of a set that its links no longer lead to.
func (d *Dir) RemoveOldGenerations(set string) {
	generation, _ := d.handle.Readlink(".." + set) // without the link, none is in use
	d.removeNumbered(".."+set+".", generation)
}

func (d *Dir) generationHolds(name string, files []File, access Access) bool {
	generation, err := d.enter(name)
	if err != nil {
		return false
	}
	defer generation.Close()
	return !slices.ContainsFunc(files, func(file File) bool { return !generation.Holds(file.Name, file.Data, access) })
}

func (d *Dir) writeGeneration(name string, files []File, access Access) error {
	generation, err := d.mkdir(name)
	if err != nil {
		return d.withPath("", err)
	}
	defer generation.Close()
	for _, file := range files {
		if err := generation.create(file.Name, file.Data, access); err != nil {
			return d.withPath(file.Name, err)
		}
	}
	return d.withPath("", generation.withFile((*os.File).Sync))
}
