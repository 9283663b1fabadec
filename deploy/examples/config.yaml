# /etc/spirelet/config.yaml, on a node. Check it with: spirelet config check
#
# `spirelet join` writes trustDomain, server, caHashes and evidence, and keeps
# whatever else is here. Every other value below is the default.
version: 1

trustDomain: prod.example
server: spire.example:8081
# caHashes: ["sha256:41d0..."]

evidence: auto # or tpm, aws, gcp or azure
tpm:
  device: /dev/tpmrm0 # SPIRELET_TPM overrides this
  # endorsementPasswordFile: /etc/spirelet/endorsement-password
  # eventLogFile: /sys/kernel/security/tpm0/binary_bios_measurements
  # ekType: rsa-2048
  # ekCertificateFile: /etc/spirelet/ek-certificate.pem
# metadata:
#   endpoint: http://[fd00:ec2::254] # SPIRELET_METADATA overrides this

# exec: kubeconfigs run `spirelet credential`. file: they name the PEM file,
# which needs a client lifetime of at least 15m.
credentialMode: exec

kubelet:
  restart: true # when it cannot load a new certificate or cluster CA by itself
apiServer:
  restart: true # on a control-plane host, when a CA is added or removed
restartSpread: 5m # nodes spread the restarts for a CA change over this time

listen: 127.0.0.1:9810 # /healthz and /metrics, or off

log:
  level: info # debug, info, warn or error
  format: text # or json

# Credentials for other programs; see docs/how-to/identities.md. After a change, run:
# spirelet config apply
# outputs:
#   backup: # the identity has this name too, unless `identity` says otherwise
#     files: {folder: /etc/backup/tls}
#     owner: backup
#     reload: {unit: backup.service}
#   ingress:
#     secret: {namespace: web, name: ingress-tls, writer: publisher}
