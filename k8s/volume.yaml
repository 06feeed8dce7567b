# Mounted at /shared in every pod that does work: the model cache, the store unless it is on S3, and your inputs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: capprov-shared}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
