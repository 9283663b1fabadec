---
apiVersion: kubeadm.k8s.io/v1beta3
kind: InitConfiguration
localAPIEndpoint:
  advertiseAddress: 10.0.0.1
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
skipPhases:
- addon/coredns # we bring our own
- addon/kube-proxy
---
apiVersion: kubeadm.k8s.io/v1beta3
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
# As Kubespray has it.
certificatesDir: /etc/kubernetes/ssl
apiServer:
  extraArgs:
    audit-log-maxage: "30"
    client-ca-file: /etc/kubernetes/pki/spirelet/ca-bundle.crt
    kubelet-certificate-authority: /etc/kubernetes/pki/spirelet/ca-bundle.crt
  extraVolumes:
  - name: spirelet-ca
    hostPath: /etc/kubernetes/pki/spirelet
    mountPath: /etc/kubernetes/pki/spirelet
    readOnly: true
    pathType: Directory
