# Only the daemon has a network. It needs the API server, whose address differs by cluster, and whatever
# hosts the profile allows, so this limits who may call it and leaves egress to the daemon's own proxy.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandboxd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sandboxd
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: sandboxd
        - namespaceSelector:
            matchLabels:
              sandboxd/client: "true"
      ports:
        - port: sandboxd
