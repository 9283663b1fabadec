# Denies every write by the nodes that `spirelet-server revoke` named. The names
# are literals, never a parameter: a missing parameter on a policy for all
# resources would stop every write in the cluster. It changes at run time, so
# `cluster apply --print` leaves it out.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{json .Policy}}
  annotations:
    spirelet/v1-names: {{json (json .Names)}}
{{- if .Machines}}
    spirelet/v1-machines: {{json (json .Machines)}}
{{- end}}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["*"]
        apiVersions: ["*"]
        operations: ["*"]
        # While no node is revoked, other writes do not pass through here at all.
        resources: [{{if .Names}}"*/*"{{else}}nodes{{end}}]
  variables:
    - name: names
      expression: {{json (json .Names)}}
    - name: creates
      expression: >-
        request.operation == 'CREATE' && request.resource.group == '' && !has(request.subResource)
        ? request.resource.resource : ''
  validations:
    # The user covers the serving certificate, and a copy of one from kubeadm.
    - expression: >-
        !has(request.userInfo.username) || !request.userInfo.username.startsWith('system:node:') ||
        !(request.userInfo.username.substring(size('system:node:')) in variables.names)
      reason: Forbidden
      message: spirelet has revoked this node
    # The group covers kube-proxy's.
    - expression: >-
        !has(request.userInfo.groups) || !request.userInfo.groups.exists(group,
        group.startsWith('spirelet:node:') && group.substring(size('spirelet:node:')) in variables.names)
      reason: Forbidden
      message: spirelet has revoked this node
    # Admission does not see reads, and a node may read the Secrets of its pods.
    - expression: >-
        !(variables.creates == 'nodes' && has(request.name) && request.name in variables.names) &&
        !(variables.creates == 'pods' && has(object.spec) && has(object.spec.nodeName) && object.spec.nodeName in variables.names)
      reason: Forbidden
      message: spirelet holds the name of this revoked node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{json .Policy}}
spec:
  policyName: {{json .Policy}}
  validationActions: [Deny]
