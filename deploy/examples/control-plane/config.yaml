# What to add to /etc/spirelet/config.yaml on each control-plane host. See
# docs/how-to/control-plane.md. The paths are those that `spirelet-server kubeadm-config
# --identity` names.
outputs:
  controller-manager:
    kubeconfig: /etc/kubernetes/pki/spirelet/controller-manager/kubeconfig
    # This host's own API server, as in kubeadm's controller-manager.conf.
    server: https://10.0.0.1:6443
    # The cluster CA is read only at the start. The kubelet starts the pod again.
    reload: {signal: TERM, process: kube-controller-manager, when: ca}
  scheduler:
    kubeconfig: /etc/kubernetes/pki/spirelet/scheduler/kubeconfig
    server: https://10.0.0.1:6443
    reload: {signal: TERM, process: kube-scheduler, when: ca}
  apiserver-kubelet-client:
    pem: /etc/kubernetes/pki/spirelet/apiserver-kubelet-client.pem
  apiserver-etcd-client:
    pem: /etc/kubernetes/pki/spirelet/apiserver-etcd-client.pem
  # Leave this out if etcd is external.
  etcd-trust:
    caFile: /etc/kubernetes/pki/etcd/spirelet-trust.crt
    ca: [spire, /etc/kubernetes/pki/etcd/ca.crt]
    # etcd reads this file only at its start. The members restart one at a time.
    reload: {signal: TERM, process: etcd}
