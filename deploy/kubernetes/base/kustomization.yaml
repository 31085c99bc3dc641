# A fleet on the landlock backend, under the restricted Pod Security level. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sandboxd
labels:
  - pairs:
      app.kubernetes.io/name: sandboxd
resources:
  - namespace.yaml
  - rbac.yaml
  - services.yaml
  - statefulset.yaml
  - disruption.yaml
  - network.yaml
configMapGenerator:
  - name: sandboxd-profile
    files:
      - profile.toml
