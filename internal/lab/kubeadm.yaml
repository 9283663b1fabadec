apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$VERSION
controlPlaneEndpoint: cp:6443
imageRepository: lab.local
networking:
  podSubnet: $PODS
etcd:
  external:
    endpoints: [http://cp:2379]
dns:
  disabled: true
# There is one of each, and on a busy machine it would lose its lease and exit.
controllerManager:
  extraArgs:
    - name: leader-elect
      value: "false"
scheduler:
  extraArgs:
    - name: leader-elect
      value: "false"
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# The control plane runs as units, so the kubelet must not see its manifests.
staticPodPath: $STATIC_PODS
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: [none]
failSwapOn: false
failCgroupV1: false
resolvConf: ""
# How full the machine's disk is must not decide a test.
imageGCHighThresholdPercent: 100
evictionHard:
  nodefs.available: 0%
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
oomScoreAdj: 0
# Zero leaves the kernel's settings alone.
conntrack:
  maxPerCore: 0
  min: 0
  tcpEstablishedTimeout: 0s
  tcpCloseWaitTimeout: 0s
