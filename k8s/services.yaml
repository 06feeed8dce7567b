# The code location: the study's definitions, its schedule and its sensors.
apiVersion: apps/v1
kind: Deployment
metadata: {name: capprov-code}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: capprov-code}
  template:
    metadata:
      labels: {app: capprov-code}
    spec:
      serviceAccountName: capprov-code
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: code
          image: capprov
          args: [dagster, code-server, start, --host, 0.0.0.0, --port, "4000", --module-name, capprov_assets.cluster_definitions]
          envFrom:
            - configMapRef: {name: capprov-settings}
            - secretRef: {name: capprov-credentials, optional: true}
          env:
            - name: DAGSTER_PG_PASSWORD
              valueFrom:
                secretKeyRef: {name: capprov-postgres, key: postgresql-password}
          readinessProbe:
            tcpSocket: {port: 4000}
          startupProbe:
            tcpSocket: {port: 4000}
            failureThreshold: 120
          livenessProbe:
            grpc: {port: 4000, service: DagsterApi}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
          resources:
            requests: {cpu: 250m, memory: 1Gi, ephemeral-storage: 256Mi}
            limits: {memory: 2Gi, ephemeral-storage: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: instance, mountPath: /etc/dagster}
            - {name: study, mountPath: /etc/capprov}
            - {name: shared, mountPath: /shared}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: instance, configMap: {name: capprov-instance}}
        - {name: study, configMap: {name: capprov-study}}
        - {name: shared, persistentVolumeClaim: {claimName: capprov-shared}}
---
apiVersion: v1
kind: Service
metadata: {name: capprov-code}
spec:
  selector: {app: capprov-code}
  ports: [{port: 4000}]
---
# The daemon: the run queue, backfills, the schedule and run monitoring.
apiVersion: apps/v1
kind: Deployment
metadata: {name: capprov-daemon}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: capprov-daemon}
  template:
    metadata:
      labels: {app: capprov-daemon}
    spec:
      serviceAccountName: capprov-launcher
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: daemon
          image: capprov
          args: [dagster-daemon, run, --workspace, /etc/dagster/workspace.yaml]
          envFrom:
            - configMapRef: {name: capprov-settings}
          env:
            - name: DAGSTER_PG_PASSWORD
              valueFrom:
                secretKeyRef: {name: capprov-postgres, key: postgresql-password}
          livenessProbe: # reads the heartbeats that its threads write to PostgreSQL
            exec:
              command: [dagster-daemon, liveness-check]
            initialDelaySeconds: 300
            periodSeconds: 120
            timeoutSeconds: 60
            failureThreshold: 5
          resources:
            requests: {cpu: 250m, memory: 1Gi, ephemeral-storage: 256Mi}
            limits: {memory: 2Gi, ephemeral-storage: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: instance, mountPath: /etc/dagster}
            - {name: shared, mountPath: /shared}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: instance, configMap: {name: capprov-instance}}
        - {name: shared, persistentVolumeClaim: {claimName: capprov-shared}}
---
# The UI has no login, so it listens on its pod's loopback and has no Service. Reach it with kubectl port-forward.
apiVersion: apps/v1
kind: Deployment
metadata: {name: capprov-webserver}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: capprov-webserver}
  template:
    metadata:
      labels: {app: capprov-webserver}
    spec:
      serviceAccountName: capprov-webserver
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: webserver
          image: capprov
          args: [dagster-webserver, --host, 127.0.0.1, --port, "3000", --workspace, /etc/dagster/workspace.yaml]
          envFrom:
            - configMapRef: {name: capprov-settings}
            - secretRef: {name: capprov-credentials, optional: true}
          env:
            - name: DAGSTER_PG_PASSWORD
              valueFrom:
                secretKeyRef: {name: capprov-postgres, key: postgresql-password}
          readinessProbe:
            exec:
              command: [python, -S, -c, "import socket; socket.create_connection(('127.0.0.1', 3000))"]
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [python, -S, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 3000); c.request('GET', '/server_info'); assert c.getresponse().status == 200"]
            initialDelaySeconds: 300
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 10
          resources:
            requests: {cpu: 250m, memory: 1Gi, ephemeral-storage: 256Mi}
            limits: {memory: 2Gi, ephemeral-storage: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: instance, mountPath: /etc/dagster}
            - {name: study, mountPath: /etc/capprov}
            - {name: shared, mountPath: /shared}
        - name: pages # the reports that the UI links to
          image: capprov
          args: [uvicorn, "capprov_resources.pages:app", --host, 127.0.0.1, --port, "3001", --log-level, warning]
          envFrom:
            - configMapRef: {name: capprov-settings}
            - secretRef: {name: capprov-credentials, optional: true}
          resources:
            requests: {cpu: 10m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shared, mountPath: /shared}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: instance, configMap: {name: capprov-instance}}
        - {name: study, configMap: {name: capprov-study}}
        - {name: shared, persistentVolumeClaim: {claimName: capprov-shared}}
