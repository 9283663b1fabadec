# The node's package, for nfpm. tools/package.sh runs it in a folder that holds these files.
name: spirelet
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: admin
maintainer: The spirelet authors
license: Apache-2.0
description: |-
  Kubernetes node credentials from TPM attestation
  Joins a machine to a cluster with no token, and keeps its kubelet and
  kube-proxy on short-lived SPIRE certificates. Includes the SPIRE agent.
# The kubelet and kubeadm are often installed without a package, so `join` checks for them.
depends: [systemd, dbus]
# The default is the name of the machine, which another build could not reproduce.
rpm: {buildhost: reproducible}
contents:
  - {src: spirelet, dst: /usr/bin/spirelet}
  - {dst: /usr/lib/spirelet, type: dir}
  - {src: spire/spire-agent, dst: /usr/lib/spirelet/spire-agent}
  - {src: systemd/spirelet.service, dst: /usr/lib/systemd/system/spirelet.service}
  - {src: systemd/spirelet-spire.service, dst: /usr/lib/systemd/system/spirelet-spire.service}
  - {src: spirelet.bash, dst: /usr/share/bash-completion/completions/spirelet}
  - {src: spirelet.fish, dst: /usr/share/fish/vendor_completions.d/spirelet.fish}
  - {src: spirelet.zsh, dst: /usr/share/zsh/vendor-completions/_spirelet, packager: deb}
  - {src: spirelet.zsh, dst: /usr/share/zsh/site-functions/_spirelet, packager: rpm}
  # Minimal images leave out /usr/share/doc, and the licences must stay.
  - {dst: /usr/share/licenses/spirelet, type: dir}
  - {src: LICENSE, dst: /usr/share/licenses/spirelet/LICENSE}
  - {src: spire/LICENSE, dst: /usr/share/licenses/spirelet/LICENSE.spire}
  - {src: LICENSE, dst: /usr/share/doc/spirelet/copyright, packager: deb}
  - {dst: /usr/share/doc/spirelet, type: dir}
  - {src: examples/config.yaml, dst: /usr/share/doc/spirelet/config.yaml}
  - {src: examples/control-plane/config.yaml, dst: /usr/share/doc/spirelet/control-plane/config.yaml}
scripts:
  postinstall: packaging/spirelet.postinstall
  preremove: packaging/spirelet.preremove
  postremove: packaging/postremove
