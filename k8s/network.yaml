# Nothing comes in, but for the two policies below.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: capprov-closed}
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: capprov-postgres}
spec:
  podSelector:
    matchLabels: {app: capprov-postgres}
  ingress:
    - from: [{podSelector: {}}]
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: capprov-code}
spec:
  podSelector:
    matchLabels: {app: capprov-code}
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: app, operator: In, values: [capprov-webserver, capprov-daemon]}]
      ports: [{port: 4000}]
