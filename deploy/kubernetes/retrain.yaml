# Daily retraining of yesterday's data. Put your image in place of `xdeepfm`, and create the Secret
# `xdeepfm-storage` with the store's credentials as environment variables.
apiVersion: v1
kind: ConfigMap
metadata:
  name: xdeepfm
data:
  CONFIG: s3://my-bucket/ads.yaml
---
# Gives the training pods names by which they reach each other.
apiVersion: v1
kind: Service
metadata:
  name: xdeepfm-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: xdeepfm-train
---
# Checks and preprocesses without holding any GPU.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: xdeepfm-prepare
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 6
      podFailurePolicy:
        rules:
          - action: FailJob  # a refusal is final
            onExitCodes: {operator: In, values: [3]}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: prepare
              image: xdeepfm
              envFrom:
                - configMapRef: {name: xdeepfm}
                - secretRef: {name: xdeepfm-storage}
              command:
                - bash
                - -euc
                - |
                  day=`date -u -d yesterday +%F`
                  xdeepfm retrain "$CONFIG" --date "$day" --stage check
                  xdeepfm retrain "$CONFIG" --date "$day" --stage preprocess
              resources:
                requests: {cpu: "16", memory: 64Gi}
---
# Trains on two nodes. The first then runs the gate.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: xdeepfm-train
spec:
  schedule: "0 4 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      completionMode: Indexed
      completions: 2
      parallelism: 2
      backoffLimit: 6
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [3]}
          - action: Ignore  # preemption is not a failure
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
      template:
        metadata:
          labels:
            app: xdeepfm-train
        spec:
          subdomain: xdeepfm-train
          restartPolicy: Never
          terminationGracePeriodSeconds: 60
          containers:
            - name: train
              image: xdeepfm
              envFrom:
                - configMapRef: {name: xdeepfm}
                - secretRef: {name: xdeepfm-storage}
              env:
                - name: JOB
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
              command:
                - bash
                - -euc
                - |
                  day=`date -u -d yesterday +%F`
                  torchrun --nnodes=2 --nproc-per-node=gpu --max-restarts=3 --rdzv-backend=c10d \
                    --rdzv-id="$JOB" --rdzv-endpoint="$JOB-0.xdeepfm-train:29400" \
                    -m xdeepfm.jobs.retrain "$CONFIG" --date "$day" --stage train &
                  ranks=$!
                  trap 'kill $ranks; wait $ranks' TERM  # so that they save before the pod goes
                  wait $ranks
                  if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
                    xdeepfm retrain "$CONFIG" --date "$day" --stage gate
                  fi
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory}
