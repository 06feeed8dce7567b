#!/usr/bin/env bash
# Deploys or updates capprov on the cluster of kubectl's current context.
set -euo pipefail

usage() {
  cat >&2 <<END
usage: $0 [-s STUDY] [-r ROOT] [-c CLASS] [-d CLASS] [-a KEY=VALUE]... [-n NAMESPACE] [-k OVERLAY] [-q] [-p] IMAGE
  -s  the study file, whose \${VARIABLES} are taken from this shell (default: the built-in example)
  -r  the store: a folder under /shared, or an s3:// URL (default: /shared/store)
  -c  the storage class of /shared, which must offer ReadWriteMany (default: the cluster's)
  -d  the storage class of PostgreSQL (default: that of -c)
  -a  an annotation of the deployment's service accounts, such as an IAM role
  -n  a namespace for capprov alone (default: capprov)
  -k  a kustomize overlay of this folder
  -q  end without the trial pods, one of which takes a GPU
  -p  print the manifests and change nothing
END
  exit 2
}
fail() {
  echo "error: $*" >&2
  exit 1
}

study="" root="" class="" database_class="" annotations="" namespace=capprov base=$(dirname "$0") print="" quick=""
while getopts s:r:c:d:a:n:k:qp option; do
  case $option in
    s) study=$OPTARG ;; r) root=$OPTARG ;; c) class=$OPTARG ;; n) namespace=$OPTARG ;; k) base=$OPTARG ;;
    d) database_class=$OPTARG ;; q) quick=--no-pods ;; p) print=1 ;;
    a)
      [[ $OPTARG =~ ^([A-Za-z0-9._/-]+)=([^[:cntrl:]\"\\]*)$ ]] || fail "-a $OPTARG: expected KEY=VALUE, with no \" or \\"
      annotations+="\"${BASH_REMATCH[1]}\": \"${BASH_REMATCH[2]}\", "
      ;;
    *) usage ;;
  esac
done
shift $((OPTIND - 1))
[ $# -eq 1 ] || usage
image=$1 store=${root:-/shared/store} study_in_pods=${study:+/etc/capprov/study.yaml}
[[ $image =~ ^[A-Za-z0-9._/:@-]+$ ]] || fail "$image is not an image name"
# The services would pull such an image anew, while each node starts steps from the copy that it has.
[[ ${image##*/} == *:* && $image != *:latest ]] || fail "$image can change under a deployment. Give each build its own tag."
[[ $namespace =~ ^[a-z0-9-]+$ ]] || fail "$namespace is not a namespace name"
for name in "$class" "$database_class"; do
  [[ $name =~ ^[a-z0-9.-]*$ ]] || fail "$name is not a storage class name"
done
[[ $store =~ ^(/shared/|s3://) ]] || fail "every pod must see $store: use /shared/... or s3://..."
[ -z "$study" ] || [ -f "$study" ] || fail "$study: no such study file"

kube() { kubectl --namespace "$namespace" "$@"; }
# A claim's class cannot change, so leaving it out of a later deployment would be refused.
deployed() { [ -n "$print" ] || kube get "$1" --ignore-not-found --output "jsonpath=$2"; }
[ -n "$class" ] || class=$(deployed pvc/capprov-shared '{.spec.storageClassName}')
if [ -z "$database_class" ]; then
  database=$(deployed statefulset/capprov-postgres '{.kind}={.spec.volumeClaimTemplates[0].spec.storageClassName}')
  [ -n "$database" ] && database_class=${database#*=} || database_class=$class
fi

# Pods have their own values for some variables, and credentials belong in the Secret.
in_study() { sed -E '/^[[:space:]]*#/d' "${study:-/dev/null}" | { grep -aoE "$1" || true; }; }
own='EXAMPLE|HOME|PATH|HF_HOME|HF_TOKEN|AWS_.*|DAGSTER_.*|CAPPROV_(NAMESPACE|PAGES_PORT|ROOT|STUDY|CACHE_BYTES)'
variables=$(in_study '\$\{[A-Za-z_][A-Za-z0-9_]*' | cut -c3- | sort -u | { grep -vxE "$own" || true; })
size=$(in_study "(^|[{, ])volume: *[\"']?[0-9.]+[MGT]i?" | head -n 1 | tr -dc '0-9.MGTi')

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
for name in $variables; do
  if value=$(printenv "$name"); then
    [[ $value != *[[:cntrl:]]* ]] || fail "the value of $name must be one line"
    printf '%s=%s\n' "$name" "$value" >>"$overlay/settings.env"
  elif [ -n "$(deployed configmap/capprov-settings "{.data.$name}")" ]; then
    fail "the deployed study has a value for $name. Export it again, or export it empty for the study's default."
  fi
done
cat >"$overlay/kustomization.yaml" <<END
resources: [base]
namespace: "$namespace"
images: [{name: capprov, newName: "$image"}]
generatorOptions: {disableNameSuffixHash: true}
configMapGenerator:
  - {name: capprov-settings, behavior: merge, envs: [settings.env]}
  - {name: capprov-study, behavior: replace, files: [study.yaml]}
patches:
END
put() { # kind, name, path, value
  cat >>"$overlay/kustomization.yaml" <<END
  - target: {kind: $1, name: "$2"}
    patch: |
      [{"op": "add", "path": "$3", "value": $4}]
END
}
[ -z "$class" ] || put PersistentVolumeClaim capprov-shared /spec/storageClassName "\"$class\""
[ -z "$size" ] || put PersistentVolumeClaim capprov-shared /spec/resources/requests/storage "\"$size\""
[ -z "$database_class" ] ||
  put StatefulSet capprov-postgres /spec/volumeClaimTemplates/0/spec/storageClassName "\"$database_class\""
[ -z "$annotations" ] || put ServiceAccount 'capprov-.*' /metadata/annotations "{${annotations%, }}"
manifests=$(kubectl kustomize "$overlay")
! grep -qE 'StudyInstance|PatientPostgres' <<<"$manifests" || fail "the overlay's dagster.yaml is out of date. See CHANGELOG.md."
[ -z "$print" ] || { echo "$manifests"; exit; }

old_store=$(deployed configmap/capprov-settings '{.data.CAPPROV_ROOT}')
old_study=$(deployed configmap/capprov-settings '{.data.CAPPROV_STUDY}')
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
# The services also come up around a study that cannot run.
kube exec deployment/capprov-webserver --container webserver -- python -m capprov_assets.readiness $quick ||
  fail "the study would not run here. Mend the causes above and deploy again."
echo "Ready. For the UI at http://127.0.0.1:3000: kubectl -n $namespace port-forward deployment/capprov-webserver 3000 3001"
