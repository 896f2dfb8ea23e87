# Daily retraining of yesterday's data. Put your image in place of `xdeepfm`, and create the Secret
# `xdeepfm-storage` with the store's credentials as environment variables.
#
# Both jobs start every hour, and go on from where the day stands. So a late day is taken up when it
# arrives, and one that is done or refused costs a few seconds. A job's date comes from its name,
# which ends with the minute at which it was due. For a job made by hand, set DAY.
apiVersion: v1
kind: ConfigMap
metadata:
  name: xdeepfm
data:
  CONFIG: s3://my-bucket/ads.yaml
  RANKS_PER_NODE: gpu
  RENDEZVOUS_PORT: "29400"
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
  schedule: "0 2-22 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 6
      podFailurePolicy:
        rules:
          - action: FailJob  # a refusal (3) is final, and a late day (2) waits for the next hour
            onExitCodes: {operator: In, values: [2, 3]}
          - action: Ignore  # preemption is not a failure
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: prepare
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
                  day=${DAY:-`date -u -d "1970-01-01 UTC + ${JOB##*-} minutes - 1 day" +%F`}
                  next=`xdeepfm retrain "$CONFIG" --date "$day" --next`
                  case $next in check | preprocess)
                    xdeepfm retrain "$CONFIG" --date "$day" --stage check
                    xdeepfm retrain "$CONFIG" --date "$day" --stage preprocess
                  esac
              resources:
                requests: {cpu: "16", memory: 64Gi}
---
# Trains on two nodes. The first then runs the gate, and needs no other pod for that.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: xdeepfm-train
spec:
  schedule: "30 2-23 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      completionMode: Indexed
      completions: 2
      parallelism: 2
      # When one pod is lost the other exits too, and both start afresh from the last checkpoint.
      # torchrun's own restarts would wait for the lost one.
      backoffLimit: 12
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3]}
          - action: Ignore
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
      template:
        metadata:
          labels:
            app: xdeepfm-train
        spec:
          subdomain: xdeepfm-train
          restartPolicy: Never
          # Time for a save under way and a last one. Keep it above torchrun's --shutdown-timeout.
          terminationGracePeriodSeconds: 900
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
                  day=${DAY:-`date -u -d "1970-01-01 UTC + ${JOB##*-} minutes - 1 day" +%F`}
                  next=`xdeepfm retrain "$CONFIG" --date "$day" --next`
                  case $next in check | preprocess)
                    echo "$day is not ready for training." >&2
                    exit 2
                  esac
                  is_first=0
                  [ "$JOB_COMPLETION_INDEX" != 0 ] || is_first=1
                  if [ "$next" = train ]; then
                    host=${RENDEZVOUS_HOST:-$JOB-0.xdeepfm-train}
                    # A pod's name is published some time after it starts.
                    for _ in {1..120}; do getent hosts "$host" >/dev/null && break; sleep 5; done
                    torchrun --nnodes=2 --nproc-per-node="$RANKS_PER_NODE" --shutdown-timeout=840 \
                      --rdzv-backend=c10d --rdzv-id="$JOB" --rdzv-endpoint="$host:$RENDEZVOUS_PORT" \
                      --rdzv-conf="is_host=$is_first" ${TORCHRUN_OPTIONS:-} \
                      -m xdeepfm.jobs.retrain "$CONFIG" --date "$day" --stage train &
                    ranks=$!
                    trap 'kill $ranks; wait $ranks' TERM  # so that they save before the pod goes
                    wait $ranks
                    trap - TERM
                  fi
                  if [ "$is_first" = 1 ] && [ "$next" != done ]; then
                    exec xdeepfm retrain "$CONFIG" --date "$day" --stage gate
                  fi
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory}
