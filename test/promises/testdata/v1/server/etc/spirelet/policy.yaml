version: 1
cluster:
  apiServer: https://cp.example:6443
  caFile: /etc/spirelet/cluster-ca.crt
  reservedNames: [legacy-1]
  kubeProxy: false
lifetimes: {client: 2d, serving: 36h}
bootProfiles:
  rack:
    requireSecureBoot: true
    reportOnly: true
    pcrs:
      - 7: sha256:7777777777777777777777777777777777777777777777777777777777777777
ekCertificates: {trustedCAs: /etc/spirelet/tpm-cas, reportOnly: true, except: [rack1-07]}
identities:
  - {name: backup, user: "backup:{node}", groups: [backups], ttl: 12h}
  - {name: etcd, user: etcd, privileged: true, etcdClient: true, selectors: ["systemd:id:etcd.service", "unix:uid:0"]}
nodes:
  - name: rack1-07
    ek: sha256:1111111111111111111111111111111111111111111111111111111111111111
    addresses: [10.0.1.7, "fd00:1::7", 10.0.9.0/24]
    bootProfile: rack
    identities: [backup, etcd]
pools:
  - {name: a, cloud: aws, account: "123456789012", region: eu-west-1, memberOf: autoscaling-group/w, namePattern: "ip-*", nodeName: private-dns-name, maxAge: 2h, identities: [backup]}
  - {name: b, cloud: gcp, project: prod, region: europe-west1, memberOf: instance-group/w, namePattern: "g-*"}
  - {name: c, cloud: azure, subscription: 00000000-0000-0000-0000-000000000001, region: westeurope, memberOf: scale-set/rg/w, namePattern: "z-*"}
clouds:
  azure:
    partition: china
    apiEndpoint: https://api.example
    proofEndpoint: https://proof.example
    loginEndpoint: https://login.example
    tlsCAFile: /etc/spirelet/tls.crt
    signerCAFile: /etc/spirelet/signer.crt
