apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: banditstream
spec:
  # No `replicas`: applying this again must not undo what the autoscaler chose.
  serviceName: banditstream
  # During a rescale no worker is ready, and lost pods must still be replaced.
  podManagementPolicy: Parallel
  # A rolling update lets the group rebalance before it stops the next worker.
  minReadySeconds: 30
  selector:
    matchLabels: { app.kubernetes.io/name: banditstream }
  template:
    metadata:
      labels: { app.kubernetes.io/name: banditstream }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8470"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: banditstream }
      containers:
        - name: worker
          image: banditstream
          envFrom:
            # BANDITSTREAM_CONSOLE_TOKEN, BANDITSTREAM_USERNAME, BANDITSTREAM_PASSWORD
            - secretRef: { name: banditstream, optional: true }
          ports:
            - { name: http, containerPort: 8470 }
          # The startup and liveness probes pass during a restore, which may take minutes.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/banditstream, readOnly: true }
            - { name: state, mountPath: /var/lib/banditstream }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: banditstream } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: banditstream
  labels: { app.kubernetes.io/name: banditstream }
spec:
  clusterIP: None
  # Metrics and the console matter most while workers restore.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: banditstream }
  ports:
    - { name: http, port: 8470, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: banditstream
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: banditstream }
