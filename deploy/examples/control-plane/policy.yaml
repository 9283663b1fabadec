# What to add to /etc/spirelet/policy.yaml for a control plane on SVIDs. See
# docs/how-to/control-plane.md. The users and groups are those of kubeadm's own
# certificates, so no role has to be bound.
identities:
  - name: controller-manager
    user: system:kube-controller-manager
    privileged: true
  - name: scheduler
    user: system:kube-scheduler
    privileged: true
  # Keep its lifetime at 15 minutes or more: the API server looks at the file only every five.
  - name: apiserver-kubelet-client
    user: kube-apiserver-kubelet-client
    # Take the group out if a ClusterRoleBinding gives this user system:kubelet-api-admin,
    # as kubeadm 1.37 and patch releases since May 2026 do.
    groups: [kubeadm:cluster-admins]
    privileged: true
  - name: apiserver-etcd-client
    user: kube-apiserver-etcd-client
    etcdClient: true
    privileged: true
