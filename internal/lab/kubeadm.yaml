apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration:
  criSocket: unix:///run/containerd/containerd.sock
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$VERSION
controlPlaneEndpoint: $ENDPOINT:6443
imageRepository: lab.local
networking:
  podSubnet: $PODS
etcd: $ETCD
dns:
  disabled: true
apiServer:
  extraArgs:
    # Otherwise each restart waits for the watches, until the kubelet kills it after 30 s.
    - name: shutdown-watch-termination-grace-period
      value: 2s
# With the default leases, these would exit whenever the machine is busy.
controllerManager:
  extraArgs:
    - name: leader-elect-lease-duration
      value: 25s
    - name: leader-elect-renew-deadline
      value: 20s
scheduler:
  extraArgs:
    - name: leader-elect-lease-duration
      value: 25s
    - name: leader-elect-renew-deadline
      value: 20s
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: [none]
failSwapOn: false
failCgroupV1: false
resolvConf: ""
# kubeadm waits for each mirror pod, which a kubelet whose API server was away retries only this often.
syncFrequency: 10s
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
