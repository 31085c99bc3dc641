# The linux backend: namespaces, a uid and a cgroup for each session. The daemon's pod is privileged.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: sandboxd
        labels:
          pod-security.kubernetes.io/enforce: privileged
          pod-security.kubernetes.io/warn: privileged
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: sandboxd
      spec:
        template:
          spec:
            securityContext:
              $patch: replace
              runAsUser: 0
              runAsGroup: 0
            containers:
              - name: sandboxd
                env:
                  - { name: SANDBOXD_BACKEND, value: linux }
                securityContext:
                  $patch: replace
                  privileged: true
                  readOnlyRootFilesystem: true
