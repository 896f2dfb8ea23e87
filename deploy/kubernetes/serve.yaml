# Serves the current version of the retraining output, and follows its promotions and rollbacks.
# Put your image in place of `xdeepfm`. Create the Secret `xdeepfm-storage` with the store's
# credentials as environment variables, and the Secret `xdeepfm-token` with the key XDEEPFM_TOKEN.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: xdeepfm-serve
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: xdeepfm-serve}
  template:
    metadata:
      labels: {app: xdeepfm-serve}
    spec:
      # The pause before the signal, and the 30 s in which the server finishes its requests.
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: serve
          image: xdeepfm
          command:
            [xdeepfm, serve, "s3://my-bucket/ads", --host, 0.0.0.0, --port, "8080", --workers, "2", --wait]
          envFrom:
            - secretRef: {name: xdeepfm-storage}
            - secretRef: {name: xdeepfm-token}
          ports:
            - {name: http, containerPort: 8080}
          # The port opens after the first model has been downloaded. This allows ten minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # the Service goes on sending requests for a moment
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 10Gi}
          volumeMounts:
            - {name: models, mountPath: /tmp}
      volumes:
        - name: models  # holds two bundles while one replaces the other
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: xdeepfm-serve
spec:
  selector: {app: xdeepfm-serve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: xdeepfm-serve
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: xdeepfm-serve}
