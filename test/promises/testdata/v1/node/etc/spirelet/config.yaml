version: 1
trustDomain: test.example
server: spire.example:8081
caHashes: ["sha256:1111111111111111111111111111111111111111111111111111111111111111"]
evidence: tpm
tpm:
  device: /dev/tpmrm1
  endorsementPasswordFile: /etc/spirelet/password
  eventLogFile: /etc/spirelet/event-log
  ekType: ecc-p384
  ekCertificateFile: /etc/spirelet/ek.pem
metadata:
  endpoint: http://metadata.example
credentialMode: file
kubelet: {restart: false}
apiServer: {restart: false}
restartSpread: 1d
listen: off
log: {level: debug, format: json}
outputs:
  backup:
    pem: /etc/backup/client.pem
    owner: backup
    group: "34"
    mode: "0640"
    reload: {unit: backup, signal: HUP, timeout: 1m, spread: 2m}
  web:
    identity: kubelet-serving
    files: {folder: /etc/web/tls, cert: web.crt, key: web.key, caFile: roots.crt}
    ca: [spire, cluster, /etc/ssl/site.crt]
    reload: {process: nginx, signal: USR1}
  roots:
    caFile: /etc/app/roots.crt
    reload: {command: [/usr/bin/app, reload], when: ca}
  tool:
    kubeconfig: /etc/tool/kubeconfig
    server: https://127.0.0.1:6443
    credentialMode: exec
    command: /opt/spirelet
  ingress:
    secret: {namespace: web, name: tls, writer: publisher}
  remote:
    secret:
      namespace: hub
      name: spoke
      cluster: /etc/hub.conf
      set:
        - {identity: backup, pem: a.pem, cert: a.crt, key: a.key, caFile: a.ca, kubeconfig: a.conf, ca: [cluster], server: "https://cp.example"}
      copy: {motd: /etc/motd}
