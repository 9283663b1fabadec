---
apiVersion: kubeadm.k8s.io/v1beta3
kind: InitConfiguration
localAPIEndpoint:
  advertiseAddress: 10.0.0.1
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
skipPhases:
- addon/coredns # we bring our own
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
# As Kubespray has it.
certificatesDir: /etc/kubernetes/ssl
apiServer:
  extraArgs:
    audit-log-maxage: "30"
