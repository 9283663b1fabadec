package kubeadmconfig

import (
	"cmp"
	"net/url"
	"path"

	"github.com/spirelet/spirelet/internal/base/hint"
	"github.com/spirelet/spirelet/internal/base/identity"
	"github.com/spirelet/spirelet/internal/base/layout"
	"github.com/spirelet/spirelet/internal/base/yamlfile"
)

const (
	// The keys of etcd.external, and the API server's flags that they become.
	caFileKey, etcdCAFlag     = "caFile", "etcd-cafile"
	certFileKey, etcdCertFlag = "certFile", "etcd-certfile"
	keyFileKey, etcdKeyFlag   = "keyFile", "etcd-keyfile"

	etcdTrustFlag     = "trusted-ca-file"
	etcdPeerTrustFlag = "peer-trusted-ca-file"
	etcdNameFlag      = "client-cert-allowed-hostname"
	etcdGatewayFlag   = "enable-grpc-gateway"
)

// etcdFiles are what a client of etcd needs.
type etcdFiles struct{ ca, cert, key string }

var defaultEtcdFiles = etcdFiles{"/etc/kubernetes/pki/etcd/ca.crt", "/etc/kubernetes/pki/etcd/server.crt", "/etc/kubernetes/pki/etcd/server.key"}

func (c *Config) externalEtcd() component { return c.component("etcd", "external") }

func (c *Config) localEtcd() component { return c.component("etcd", "local") }

func (c *Config) hasLocalEtcd() bool { return c.externalEtcd().section().IsNull() }

func (c *Config) checkEtcdShape() error {
	external := c.externalEtcd().section()
	return cmp.Or(
		c.cluster.Get("etcd").Pairs(anyKey),
		c.localEtcd().check(etcdTrustFlag, etcdNameFlag, etcdGatewayFlag),
		external.Pairs(anyKey),
		external.Get("endpoints").Each(yamlfile.Skip))
}

// secureEndpoints returns the endpoints of an external etcd if they are https, and else none.
func (c *Config) secureEndpoints() (secure []string, err error) {
	var plain string
	for _, item := range c.externalEtcd().section().Get("endpoints").Items() {
		endpoint, err := url.Parse(item.String())
		switch {
		case err != nil || endpoint.Scheme == "" || endpoint.Opaque != "":
			return nil, c.errorAt(item, "the etcd endpoint %.200q is not a URL such as https://etcd1.example:2379", item.String())
		case endpoint.Scheme == "https":
			secure = append(secure, item.String())
		default:
			plain = item.String()
		}
		if plain != "" && len(secure) > 0 {
			return nil, hint.Wrap(c.errorAt(item, "the etcd endpoints mix schemes: %s and %s", secure[0], plain),
				"the API server has one TLS setting for all of them: make every endpoint https, or every one http")
		}
	}
	return secure, nil
}

// externalFiles are those of etcd.external, which kubeadm uses itself.
func (c *Config) externalFiles() etcdFiles {
	external := c.externalEtcd().section()
	return etcdFiles{external.Get(caFileKey).String(), external.Get(certFileKey).String(), external.Get(keyFileKey).String()}
}

// apiServerFiles are externalFiles, with the overrides of apiServer.extraArgs.
func (c *Config) apiServerFiles() etcdFiles {
	given, flags := c.externalFiles(), c.apiServer()
	return etcdFiles{
		cmp.Or(flags.get(etcdCAFlag).String(), given.ca),
		cmp.Or(flags.get(etcdCertFlag).String(), given.cert),
		cmp.Or(flags.get(etcdKeyFlag).String(), given.key),
	}
}

// fillExternalEtcd names the files that https endpoints lack, with cert and key
// as the pair. kubeadm accepts a configuration without them, and the API server
// then exits without saying why.
func (c *Config) fillExternalEtcd(cert, key string) error {
	secure, err := c.secureEndpoints()
	if err != nil {
		return err
	}
	for _, files := range []etcdFiles{c.externalFiles(), c.apiServerFiles()} {
		if (files.cert == "") != (files.key == "") && !c.hasLocalEtcd() {
			return hint.Wrap(c.errorAt(c.externalEtcd().section(), "the external etcd has an incomplete key pair: %s is given, and one of certFile and keyFile is missing", files.cert+files.key),
				"give both, or neither to have them filled in")
		}
	}
	if len(secure) == 0 {
		return nil
	}
	fill := func(key, file string) {
		c.externalEtcd().edit().Set(key, yamlfile.String(file))
		c.note("etcd.external.%s is now %s; --check tries it on a control-plane host", key, file)
	}
	have := c.apiServerFiles()
	// kubeadm refuses a pair without caFile, whatever the flags say.
	if given := c.externalFiles(); given.ca == "" && (have.ca == "" || have.cert == "" || given.cert != "") {
		fill(caFileKey, cmp.Or(have.ca, defaultEtcdFiles.ca))
	}
	if have.cert == "" {
		fill(certFileKey, cert)
		fill(keyFileKey, key)
	}
	return nil
}

func (c *Config) etcdTrustFile() string { return path.Join(c.certificatesDir(), layout.EtcdTrustName) }

// flagSetting is a flag with its value.
type flagSetting struct{ name, value string }

// localEtcdFlags go together: the SPIRE root without the name would let every SVID in.
func (c *Config) localEtcdFlags() []flagSetting {
	return []flagSetting{
		{etcdTrustFlag, c.etcdTrustFile()},
		{etcdNameFlag, identity.EtcdClientName},
		// The JSON gateway calls etcd as a client, fails the name check, and fills the log.
		{etcdGatewayFlag, "false"},
	}
}

// turnEtcdClientOn edits etcd's settings, and reports whether the API server still needs its flags.
func (c *Config) turnEtcdClientOn() (needsFlags bool, err error) {
	if c.hasLocalEtcd() {
		return true, c.trustSVIDInLocalEtcd()
	}
	if secure, err := c.secureEndpoints(); err != nil || len(secure) == 0 {
		c.note("%s stays off, because etcd is not called over https", EtcdClient)
		return false, err
	}
	if err := c.fillExternalEtcd(layout.APIServerEtcdClientFile, layout.APIServerEtcdClientFile); err != nil {
		return false, err
	}
	c.note("each etcd member must trust the SPIRE roots for clients, never for peers, and run with --%s=%s", etcdNameFlag, identity.EtcdClientName)
	// A pair that the operator gave stays, for kubeadm's own calls and for backing out.
	return c.apiServerFiles().cert != layout.APIServerEtcdClientFile, nil
}

func (c *Config) trustSVIDInLocalEtcd() error {
	etcd := c.localEtcd()
	if peers := etcd.get(etcdPeerTrustFlag); peers.String() == c.etcdTrustFile() {
		return hint.Wrap(c.errorAt(peers, "%s has the SPIRE roots, so every SVID could pass for an etcd member", etcdPeerTrustFlag), "take that flag out")
	}
	for _, flag := range c.localEtcdFlags() {
		if err := c.setUnlessOverridden(etcd, flag.name, flag.value); err != nil {
			return err
		}
	}
	return nil
}

func (c *Config) turnEtcdClientOff() error {
	if etcd := c.localEtcd(); etcd.get(etcdTrustFlag).String() == c.etcdTrustFile() {
		for _, flag := range c.localEtcdFlags() {
			etcd.unset(flag.name, flag.value)
		}
	}
	if c.externalFiles().cert != layout.APIServerEtcdClientFile {
		return nil
	}
	external := c.externalEtcd().edit()
	external.Delete(certFileKey)
	external.Delete(keyFileKey)
	return c.fillExternalEtcd(defaultEtcdFiles.cert, defaultEtcdFiles.key)
}
