# A daemon names its node here while it restarts that host's API server.
apiVersion: v1
kind: ConfigMap
metadata:
  name: spirelet-api-server-restart
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: spirelet-nodes
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [spirelet-api-server-restart]
    verbs: [get, patch]
  # `spirelet doctor` compares kube-proxy's version with the kubelet's.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [spirelet-kube-proxy]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: spirelet-nodes
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: spirelet-nodes
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: spirelet:nodes
---
# All that revoke, readmit, prune and nodes need. It is bound to no one. Its
# holder can delete or change any pod and deny any write, so bind it with care.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: spirelet-revoke
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [spirelet-revoked]
    verbs: [get, update, patch]
  # A dry run of create shows when the denial is in force.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, create, delete, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete, patch] # patch takes off finalizers
