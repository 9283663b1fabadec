package authorizer

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/google/renameio/v2"

	"github.com/spirelet/spirelet/internal/base/atomicfile"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/plainfile"
	"github.com/spirelet/spirelet/internal/node/controlplane"
	"github.com/spirelet/spirelet/internal/node/process"
)

func kubeadmChain() chain { return chain{builtIn("Node"), builtIn("RBAC")} }

func (c chain) equal(other chain) bool { return bytes.Equal(c.encode(), other.encode()) }

// followSite sets site, edit and siteErr. While no API server uses our file, the site's file is accepted as it is.
// Afterwards a change stays a pending edit until the API server has loaded it, because we cannot check its CEL.
func (h *host) followSite() {
	var source chain
	if h.siteErr = h.keepSiteFile(); h.siteErr == nil {
		source, h.siteErr = h.readSiteFile()
	}
	if h.site == nil && h.inUse {
		h.accept(h.siteInForce(source))
	}
	switch {
	case h.siteErr != nil:
	case !h.inUse, h.checkNeeds(h.site) != nil:
		h.accept(source)
	case !source.equal(h.site):
		h.edit = source
	}
}

func (h *host) accept(site chain) { h.site, h.Site, h.edit = site, string(site.encode()), nil }

// siteInForce recovers the site's authorizers on a host that has lost its record. It reads them from the authorization
// file, if that is left.
func (h *host) siteInForce(fallback chain) chain {
	text, _ := plainfile.Read(h.root.Path(layout.AuthorizationFile))
	if site, err := parseSite(text); err == nil {
		return site
	}
	if fallback != nil {
		return fallback
	}
	return kubeadmChain()
}

// keepSiteFile makes the site's file from the API server's flags, at first and whenever they change. It restores a deleted one.
func (h *host) keepSiteFile() error {
	path := h.root.Path(layout.SiteAuthorizersFile)
	_, err := os.Lstat(path)
	missing := errors.Is(err, fs.ErrNotExist)
	flags := h.flagsInForce()
	switch {
	case flags != nil && (h.site == nil && missing || h.site != nil && !slices.Equal(flags, h.Flags)):
		if err = h.writeSiteFile(flags); err != nil {
			return fmt.Errorf("the API server's flags: %w", err)
		}
	case missing && h.Link != "":
		err = renameio.Symlink(h.Link, path)
	case missing && h.site != nil:
		err = h.writeChain(h.site)
	case missing && h.inUse:
		err = h.writeChain(h.siteInForce(nil))
	default:
		err = nil
	}
	if flags != nil {
		h.Flags = flags
	}
	if err == nil {
		h.Link, _ = os.Readlink(path)
	}
	return err
}

// writeChain writes the site's file, but creates none for kubeadm's default authorizers. A site with other authorizers
// mounts the file in its manifest. On a host prepared without them, the missing file then keeps the API server from
// starting with the wrong ones.
func (h *host) writeChain(site chain) error {
	path := h.root.Path(layout.SiteAuthorizersFile)
	if _, err := os.Lstat(path); err != nil && site.equal(kubeadmChain()) {
		return nil
	}
	return atomicfile.Write(path, site.encode(), 0o644)
}

// flagsInForce returns the API server's authorization flags. It returns nil if our file has replaced them, or there is
// no API server yet.
func (h *host) flagsInForce() []string {
	if h.inUse {
		return nil
	}
	if flags := authorizationFlags(controlplane.ReadManifest(h.root).Args()); flags != nil {
		return flags
	}
	running, _ := controlplane.RunningAPIServer(h.root) // a unit, or a pod whose command is a script
	if file, _ := process.Flag(running.Args, configFlag); file == layout.AuthorizationFile {
		return nil
	}
	return authorizationFlags(running.Args)
}

func (h *host) writeSiteFile(flags []string) error {
	path := h.root.Path(layout.SiteAuthorizersFile)
	if own, _ := process.Flag(flags, configFlag); own != "" {
		if own = h.onHost(absolute(own)); own == path || own == h.root.Path(layout.AuthorizationFile) {
			return nil
		}
		return renameio.Symlink(own, path)
	}
	site, err := translate(flags)
	if err != nil {
		return err
	}
	return h.writeChain(site)
}

func (h *host) readSiteFile() (chain, error) {
	if _, err := os.Lstat(h.root.Path(layout.SiteAuthorizersFile)); errors.Is(err, fs.ErrNotExist) {
		return kubeadmChain(), nil
	}
	text, err := plainfile.Read(h.root.Path(layout.SiteAuthorizersFile))
	if err != nil {
		return nil, err
	}
	site, err := h.usable(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", layout.SiteAuthorizersFile, err)
	}
	return site, nil
}

// replaceSite copies text into the site's file. A symbolic link would let whoever can write the original grant every
// right.
func (h *host) replaceSite(text []byte) error {
	site, err := h.usable(text)
	if err != nil {
		return fmt.Errorf("the given authorizers: %w", err)
	}
	_ = h.keepSiteFile() // if the flags name this very file, it stays the source
	path := h.root.Path(layout.SiteAuthorizersFile)
	if current, _ := plainfile.Read(path); !bytes.Equal(current, text) {
		if err := atomicfile.Write(path, text, 0o644); err != nil {
			return err
		}
	}
	h.chosen(site)
	return nil
}

// replaceFlags is replaceSite for flags that no manifest has yet.
func (h *host) replaceFlags(given []string) error {
	flags := authorizationFlags(given)
	if len(flags) != len(given) {
		return fmt.Errorf("only %s, %s and authorization-webhook-* choose authorizers", configFlag, modeFlag)
	}
	site, err := translate(flags)
	if own, _ := process.Flag(flags, configFlag); own != "" {
		var text []byte
		if text, err = plainfile.Read(h.onHost(absolute(own))); err == nil {
			site, err = parseSite(text)
		}
	}
	if err == nil {
		err = h.checkNeeds(site)
	}
	if err == nil {
		err = h.writeSiteFile(flags)
	}
	if err != nil {
		return fmt.Errorf("the given flags: %w", err)
	}
	h.chosen(site)
	return nil
}

// chosen accepts what the operator gave. Only a later change of the API server's flags replaces it.
func (h *host) chosen(site chain) {
	if flags := h.flagsInForce(); flags != nil {
		h.Flags = flags
	}
	h.Link, _ = os.Readlink(h.root.Path(layout.SiteAuthorizersFile))
	h.accept(site)
}

func (h *host) usable(text []byte) (chain, error) {
	site, err := parseSite(text)
	if err != nil {
		return nil, err
	}
	return site, h.checkNeeds(site)
}

// checkNeeds looks for what these authorizers need on this host, and without which the API server does not start.
func (h *host) checkNeeds(site chain) error {
	if slices.Contains(site, builtIn("ABAC")) && h.lacksPolicyFile() {
		return fmt.Errorf("the API server does not start with ABAC unless it has --%s: set that flag first", policyFileFlag)
	}
	for _, l := range site {
		if l.Webhook != nil {
			if _, err := plainfile.Read(h.onHost(l.Webhook.Connection.Kubeconfig)); err != nil {
				return fmt.Errorf("the kubeconfig of the webhook %s: %w", l.Name, err)
			}
		}
	}
	return nil
}

// lacksPolicyFile is false on a host that has no API server yet, since its flags are not known.
func (h *host) lacksPolicyFile() bool {
	args := controlplane.ReadManifest(h.root).Args()
	if authorizationFlags(args) == nil {
		running, _ := controlplane.RunningAPIServer(h.root) // a unit, or a pod whose command is a script
		args = running.Args
	}
	file, _ := process.Flag(args, policyFileFlag)
	return len(args) > 0 && file == ""
}

// onHost returns where a file lies that the API server sees at path.
func (h *host) onHost(path string) string {
	return h.root.Path(controlplane.ReadManifest(h.root).OnHost(path))
}
