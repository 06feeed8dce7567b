#!/usr/bin/env bash
# Deploys or updates capprov on the cluster of kubectl's current context.
set -euo pipefail

usage() {
  cat >&2 <<END
usage: $0 [-s STUDY] [-r ROOT] [-c CLASS] [-n NAMESPACE] [-k OVERLAY] [-p] IMAGE
  -s  the study file (default: the built-in example)
  -r  the store: a folder under /shared, or an s3:// URL (default: /shared/store)
  -c  the storage class of /shared, which must offer ReadWriteMany (default: the cluster's)
  -n  a namespace for capprov alone (default: capprov)
  -k  a kustomize overlay of this folder
  -p  print the manifests and change nothing
END
  exit 2
}
fail() {
  echo "error: $*" >&2
  exit 1
}

study="" root="" class="" namespace=capprov base=$(dirname "$0") print=""
while getopts s:r:c:n:k:p option; do
  case $option in
    s) study=$OPTARG ;; r) root=$OPTARG ;; c) class=$OPTARG ;; n) namespace=$OPTARG ;; k) base=$OPTARG ;;
    p) print=1 ;; *) usage ;;
  esac
done
shift $((OPTIND - 1))
[ $# -eq 1 ] || usage
image=$1 store=${root:-/shared/store} study_in_pods=${study:+/etc/capprov/study.yaml}
[[ $image =~ ^[A-Za-z0-9._/:@-]+$ ]] || fail "$image is not an image name"
[[ $namespace =~ ^[a-z0-9-]+$ ]] || fail "$namespace is not a namespace name"
[[ $class =~ ^[a-z0-9.-]*$ ]] || fail "$class is not a storage class name"
[[ $store =~ ^(/shared/|s3://) ]] || fail "every pod must see $store: use /shared/... or s3://..."
[ -z "$study" ] || [ -f "$study" ] || fail "$study: no such study file"

kube() { kubectl --namespace "$namespace" "$@"; }
# A claim's class cannot change, so leaving it out of a later deployment would be refused.
[ -n "$class$print" ] || class=$(kube get pvc capprov-shared --ignore-not-found --output "jsonpath={.spec.storageClassName}")

overlay=$(mktemp -d)
trap 'rm -rf "$overlay"' EXIT
ln -s "$(cd "$base" && pwd)" "$overlay/base"
cp "${study:-/dev/null}" "$overlay/study.yaml"
cat >"$overlay/settings.env" <<END
CAPPROV_NAMESPACE=$namespace
CAPPROV_ROOT=$store
CAPPROV_STUDY=$study_in_pods
DAGSTER_CURRENT_IMAGE=$image
END
cat >"$overlay/kustomization.yaml" <<END
resources: [base]
namespace: "$namespace"
images: [{name: capprov, newName: "$image"}]
generatorOptions: {disableNameSuffixHash: true}
configMapGenerator:
  - {name: capprov-settings, behavior: merge, envs: [settings.env]}
  - {name: capprov-study, behavior: replace, files: [study.yaml]}
END
[ -z "$class" ] || cat >>"$overlay/kustomization.yaml" <<END
patches:
  - target: {kind: PersistentVolumeClaim, name: capprov-shared}
    patch: '[{"op": "add", "path": "/spec/storageClassName", "value": "$class"}]'
END
manifests=$(kubectl kustomize "$overlay")
[ -z "$print" ] || { echo "$manifests"; exit; }

setting() { kube get configmap capprov-settings --ignore-not-found --output "jsonpath={.data.$1}"; }
old_store=$(setting CAPPROV_ROOT)
old_study=$(setting CAPPROV_STUDY)
if [ -z "$old_store" ]; then
  pods=$(kube get pods --output name)
  [ -z "$pods" ] || fail "$namespace already has pods, and capprov would close their ports. Give another namespace with -n."
else
  # Falling back to a default would start the work over on another store, or run the example in place of the study.
  [ -n "$root" ] || [ "$old_store" = "$store" ] || fail "the deployed store is $old_store. Give -r again."
  [ -n "$study" ] || [ -z "$old_study" ] || fail "a study is deployed. Give -s again."
fi
kube apply --filename - <<<"$manifests"
password=$(kube get secret capprov-postgres --ignore-not-found --output name)
if [ -z "$password" ]; then
  od -An -N24 -tx1 /dev/urandom | tr -d ' \n' |
    kube create secret generic capprov-postgres --from-file=postgresql-password=/dev/stdin
fi
services=(deployment/capprov-code deployment/capprov-daemon deployment/capprov-webserver)
[ -z "$old_store" ] || kube rollout restart "${services[@]}" # to read the new study and settings
for part in statefulset/capprov-postgres "${services[@]}"; do
  kube rollout status "$part" --timeout 20m || fail "$part did not start. See: kubectl -n $namespace describe pods,pvc"
done
# The services also come up around a study that does not load. This query needs only the study and the store.
kube exec deployment/capprov-code -- capprov sql ${study_in_pods:+"$study_in_pods"} --query "SELECT 1" >/dev/null ||
  fail "the pods cannot open the study or its store. Mend the cause above and deploy again."
echo "Ready. For the UI at http://127.0.0.1:3000: kubectl -n $namespace port-forward deployment/capprov-webserver 3000"
