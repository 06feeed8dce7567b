# The daemon and run pods start Jobs, watch them and stop them. Step pods get no token.
apiVersion: v1
kind: ServiceAccount
metadata: {name: capprov-launcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: capprov-launcher}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: capprov-launcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capprov-launcher}
subjects: [{kind: ServiceAccount, name: capprov-launcher}]
---
# The webserver only stops runs.
apiVersion: v1
kind: ServiceAccount
metadata: {name: capprov-webserver}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: capprov-webserver}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: capprov-webserver}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capprov-webserver}
subjects: [{kind: ServiceAccount, name: capprov-webserver}]
---
# The code location's sensor says why pods wait or died, and removes the Jobs of runs that are over.
apiVersion: v1
kind: ServiceAccount
metadata: {name: capprov-code}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: capprov-code}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [list, delete]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: capprov-code}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: capprov-code}
subjects: [{kind: ServiceAccount, name: capprov-code}]
