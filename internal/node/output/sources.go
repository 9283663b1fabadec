package output

import (
	"errors"
	"fmt"

	"github.com/spirelet/spirelet/internal/base/certset"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/config"
	"github.com/spirelet/spirelet/internal/node/output/safedir"
	"github.com/spirelet/spirelet/internal/node/sink"
)

// sources reads the files that an output includes. While one is missing or
// damaged its last good content is used, so that certificates go on rotating.
type sources struct {
	root     layout.Root
	lastGood map[string][]byte
	// stale says why an old content was used.
	stale error
}

// readCopy follows no link that another user could have placed, because whatever the file holds is published.
func (s *sources) readCopy(path string) ([]byte, error) {
	data, err := safedir.ReadFile(s.root, path)
	return s.keep(path, data, err, nonEmpty)
}

func (s *sources) readCAs(path string) ([]byte, error) {
	data, err := plainfile.Read(s.root.Path(path))
	return s.keep(path, data, err, onlyCertificates)
}

func (s *sources) keep(path string, data []byte, err error, clean func([]byte) ([]byte, error)) ([]byte, error) {
	if err == nil {
		if data, err = clean(data); err != nil {
			err = fmt.Errorf("%s: %w", path, err)
		}
	}
	if err == nil {
		s.lastGood[path] = data
	} else if s.lastGood[path] == nil {
		return nil, err
	} else {
		s.stale = fmt.Errorf("%w; its last good content is used", err)
	}
	return s.lastGood[path], nil
}

func nonEmpty(data []byte) ([]byte, error) {
	if len(data) == 0 {
		return nil, errors.New("it is empty")
	}
	return data, nil
}

// onlyCertificates keeps a private key in a CA's file out of the output.
func onlyCertificates(data []byte) ([]byte, error) {
	set, err := certset.Parse(data)
	if err == nil && len(set) == 0 {
		err = errors.New("it holds no certificate")
	}
	return set.PEM(), err
}

// authorities returns the CA certificates of these sources, each once.
func (s *sources) authorities(names []string, installed sink.Installed) ([]byte, error) {
	var all []byte
	for _, name := range names {
		var data []byte
		var err error
		switch name {
		case config.SPIRERoots:
			data = certset.Set(installed.Roots.X509Authorities()).PEM()
		case config.ClusterCA:
			if data, err = onlyCertificates([]byte(installed.State.ClusterCA)); err != nil {
				err = fmt.Errorf("the granted cluster CA: %w", err)
			}
		default:
			data, err = s.readCAs(name)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, data...)
	}
	if all == nil {
		return nil, nil
	}
	return onlyCertificates(all)
}
