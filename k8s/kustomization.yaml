# deploy.sh adds the image, the namespace and the study to this. To change more, give it an overlay with -k.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: capprov
resources:
  - namespace.yaml
  - access.yaml
  - network.yaml
  - volume.yaml
  - postgres.yaml
  - services.yaml
generatorOptions:
  disableNameSuffixHash: true # dagster.yaml names these maps
configMapGenerator:
  - name: capprov-instance
    files: [dagster.yaml, workspace.yaml]
  - name: capprov-study
  - name: capprov-settings
    literals:
      - CAPPROV_CACHE_BYTES=5368709120 # half of a service's or a run's /tmp; a step has its own
      - CAPPROV_NAMESPACE=capprov
      - CAPPROV_PAGES_PORT=3001
      - CAPPROV_ROOT=/shared/store
      - CAPPROV_STUDY=
      - DAGSTER_CURRENT_IMAGE=capprov
      - DAGSTER_HOME=/etc/dagster
      - HF_HOME=/shared/models
      - HOME=/tmp
