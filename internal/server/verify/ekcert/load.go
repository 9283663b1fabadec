package ekcert

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// MaxAuthorityBytes is far above the 4 MB that the CAs of all manufacturers have together.
	MaxAuthorityBytes = 64 << 20
	rereadAfter       = time.Second
)

type file struct {
	path string
	data []byte
}

// LoadAuthorities reads a file, or the certificate files of a folder.
func LoadAuthorities(path string) (*Authorities, error) {
	files, err := readFiles(path)
	if err != nil {
		return nil, err
	}
	return parseFiles(files)
}

func parseFiles(files []file) (*Authorities, error) {
	a := new(Authorities)
	for _, f := range files {
		if err := a.Add(f.data); err != nil {
			return nil, fmt.Errorf("%s: %w", f.path, err)
		}
	}
	return a, nil
}

func readFiles(path string) (files []file, err error) {
	paths, err := listFiles(path)
	if err != nil {
		return nil, err
	}
	left := int64(MaxAuthorityBytes)
	for _, name := range paths {
		data, err := readRegular(name, left+1)
		if err != nil {
			return nil, err
		}
		if left -= int64(len(data)); left < 0 {
			return nil, fmt.Errorf("%s holds more than %d MiB", path, MaxAuthorityBytes>>20)
		}
		files = append(files, file{name, data})
	}
	return files, nil
}

func listFiles(path string) (paths []string, err error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	endings := []string{".pem", ".crt", ".cer", ".der"}
	for _, entry := range entries {
		if name := entry.Name(); name[0] != '.' && slices.Contains(endings, strings.ToLower(filepath.Ext(name))) {
			paths = append(paths, filepath.Join(path, name))
		}
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("%s has no file that ends in %s", path, strings.Join(endings, ", "))
	}
	return paths, nil
}

func readRegular(path string, limit int64) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(io.LimitReader(f, limit))
}

// Source follows the authorities at some paths. It is safe for concurrent use.
type Source struct {
	mu    sync.Mutex
	paths map[string]*followed
}

type followed struct {
	read time.Time
	hash [sha256.Size]byte
	good *Authorities
	err  error
}

// Current returns the last good authorities at path, or nil if there never were
// any, and what is wrong with the files now. It reads them at most once a second.
func (s *Source) Current(path string) (*Authorities, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.paths == nil {
		s.paths = map[string]*followed{}
	}
	f := s.paths[path]
	if f == nil {
		f = new(followed)
		s.paths[path] = f
	}
	if time.Since(f.read) >= rereadAfter {
		f.read, f.err = time.Now(), f.refresh(path)
	}
	return f.good, f.err
}

func (f *followed) refresh(path string) error {
	files, err := readFiles(path)
	if err != nil {
		return err
	}
	var hash [sha256.Size]byte
	for _, file := range files {
		hash = sha256.Sum256(append(hash[:], file.data...))
	}
	if hash == f.hash {
		return nil
	}
	a, err := parseFiles(files)
	if err == nil {
		f.good, f.hash = a, hash
	}
	return err
}
