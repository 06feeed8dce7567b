#!/usr/bin/env bash
# Deploys or updates capprov on the cluster of kubectl's current context.
set -euo pipefail

usage() {
  cat >&2 <<END
usage: $0 [-s STUDY] [-r ROOT] [-n NAMESPACE] [-k OVERLAY] [-p] IMAGE
  -s  the study file (default: the built-in example)
  -r  the store: a folder under /shared, or an s3:// URL (default: /shared/store)
  -n  a namespace for capprov alone (default: capprov)
  -k  a kustomize overlay of this folder
  -p  print the manifests and change nothing
END
  exit 2
}

study="" root=/shared/store namespace=capprov base=$(dirname "$0") print=""
while getopts s:r:n:k:p option; do
  case $option in
    s) study=$OPTARG ;; r) root=$OPTARG ;; n) namespace=$OPTARG ;; k) base=$OPTARG ;; p) print=1 ;; *) usage ;;
  esac
done
shift $((OPTIND - 1))
[ $# -eq 1 ] || usage
image=$1
[[ $image =~ ^[A-Za-z0-9._/:@-]+$ ]] || { echo "error: $image is not an image name" >&2; exit 2; }
[[ $namespace =~ ^[a-z0-9-]+$ ]] || { echo "error: $namespace is not a namespace name" >&2; exit 2; }
[[ $root =~ ^(/shared/|s3://) ]] || { echo "error: every pod must see $root: use /shared/... or s3://..." >&2; exit 2; }
[ -z "$study" ] || [ -f "$study" ] || { echo "error: $study: no such study file" >&2; exit 2; }

overlay=$(mktemp -d)
trap 'rm -rf "$overlay"' EXIT
ln -s "$(cd "$base" && pwd)" "$overlay/base"
cp "${study:-/dev/null}" "$overlay/study.yaml"
cat >"$overlay/settings.env" <<END
CAPPROV_NAMESPACE=$namespace
CAPPROV_ROOT=$root
CAPPROV_STUDY=${study:+/etc/capprov/study.yaml}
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
manifests=$(kubectl kustomize "$overlay")
[ -z "$print" ] || { echo "$manifests"; exit; }

kube() { kubectl --namespace "$namespace" "$@"; }
running=$(kube get deployment capprov-code --ignore-not-found --output name)
kube apply --filename - <<<"$manifests"
password=$(kube get secret capprov-postgres --ignore-not-found --output name)
if [ -z "$password" ]; then
  od -An -N24 -tx1 /dev/urandom | tr -d ' \n' |
    kube create secret generic capprov-postgres --from-file=postgresql-password=/dev/stdin
fi
services=(deployment/capprov-code deployment/capprov-daemon deployment/capprov-webserver)
[ -z "$running" ] || kube rollout restart "${services[@]}" # to read the new study and settings
for part in statefulset/capprov-postgres "${services[@]}"; do
  kube rollout status "$part" --timeout 20m
done
echo "Ready. For the UI at http://127.0.0.1:3000: kubectl -n $namespace port-forward deployment/capprov-webserver 3000"
