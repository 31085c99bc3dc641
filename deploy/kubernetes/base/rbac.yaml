apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandboxd
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandboxd
rules:
  # Who the replicas are, and where.
  - apiGroups: [apps]
    resources: [statefulsets]
    resourceNames: [sandboxd]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Sessions' names, and revocations.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandboxd
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sandboxd
subjects:
  - kind: ServiceAccount
    name: sandboxd
