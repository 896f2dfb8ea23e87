# Retraining, and the refresh of the lookups. Put your image in place of `xdeepfm`, create the Secret
# `xdeepfm-storage` with the store's credentials as environment variables, and size the resources.
#
# xdeepfm-retrain starts every hour, and takes the last period that had ended when it was due. It
# goes on from where that period stands: late data is taken up when it arrives, and a period that is
# done or refused costs a few seconds. It holds no GPU. Only when there is a model to train does it
# create a job from xdeepfm-train. For a job made by hand, set PERIOD, such as 2026-03-31.
#
# To run hourly, set `retrain.period: 1h` in the config, and change the two lines marked "hourly".
apiVersion: v1
kind: ConfigMap
metadata:
  name: xdeepfm
data:
  CONFIG: s3://my-bucket/ads.yaml
  PERIOD_HOURS: "24"  # hourly: "1"
  RANKS_PER_NODE: gpu
  RENDEZVOUS_PORT: "29400"
  TMPDIR: /scratch  # for drafts of checkpoints, downloads and Spark's spills
  SPARK_LOCAL_DIRS: /scratch
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: xdeepfm-retrain
spec:
  schedule: "0 2-23 * * *"  # hourly: "10 * * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid  # the next run learns the rows of any period that was passed over
  jobTemplate:
    spec:
      backoffLimit: 6
      podFailurePolicy:
        rules:
          - action: FailJob  # a refusal (3) is final, and late data (2) waits for the next hour
            onExitCodes: {operator: In, values: [2, 3]}
          - action: Ignore  # preemption is not a failure
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
      template:
        spec:
          serviceAccountName: xdeepfm-retrain
          restartPolicy: Never
          containers:
            - name: retrain
              image: xdeepfm
              envFrom:
                - configMapRef: {name: xdeepfm}
                - secretRef: {name: xdeepfm-storage}
              env:
                - name: JOB  # its name ends with the minute at which it was due
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
              command:
                - bash
                - -euc
                - |
                  if [ -z "${PERIOD:-}" ]; then
                    let "hour = (${JOB##*-} / 60 / PERIOD_HOURS - 1) * PERIOD_HOURS"
                    format=%FT%H
                    [ "$PERIOD_HOURS" != 24 ] || format=%F
                    PERIOD=`date -u -d "1970-01-01 UTC + $hour hours" "+$format"`
                  fi
                  retrain() { xdeepfm retrain "$CONFIG" --date "$PERIOD" "$@"; }
                  next=`retrain --next`
                  [ "$next" != done ] || exit 0

                  # If this pod replaces a lost one, it goes on waiting for the same training job.
                  # Any other such job is left over from an earlier run.
                  job=xdeepfm-train-${PERIOD,,}
                  spared=none
                  [ "$next" != train ] || spared=$job
                  kubectl delete jobs --selector=app=xdeepfm-train --cascade=foreground \
                    --field-selector="metadata.name!=$spared"

                  case $next in check | preprocess)
                    retrain --stage check
                    retrain --stage preprocess
                    next=`retrain --next`
                  esac
                  if [ "$next" = train ]; then
                    found=`kubectl get job "$job" --ignore-not-found --output=name`
                    [ -n "$found" ] || kubectl create job "$job" --from=cronjob/xdeepfm-train
                    state=
                    until [[ " $state " =~ \ (Complete|Failed)\  ]]; do
                      sleep "${POLL_SECONDS:-10}"
                      state=`kubectl get job "$job" --output='jsonpath={.status.conditions[?(@.status=="True")].type}'`
                    done
                    kubectl logs "job/$job" --tail=20 || true
                    kubectl delete job "$job" --cascade=foreground
                    [[ $state = *Complete* ]] || { echo "$job has failed." >&2; exit 1; }
                  fi
                  retrain --stage gate
              resources:
                requests: {cpu: "16", memory: 64Gi, ephemeral-storage: 100Gi}
                limits: {memory: 64Gi}
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
          volumes:
            - name: scratch
              emptyDir: {}
---
# The template of the job that trains on two nodes. It stays suspended, and never starts by itself.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: xdeepfm-train
spec:
  schedule: "@yearly"
  suspend: true
  jobTemplate:
    metadata:
      labels:
        app: xdeepfm-train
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
          automountServiceAccountToken: false
          # Time for a save under way and a last one. The launcher gives the ranks 840 seconds.
          terminationGracePeriodSeconds: 900
          containers:
            - name: train
              image: xdeepfm
              envFrom:
                - configMapRef: {name: xdeepfm}
                - secretRef: {name: xdeepfm-storage}
              env:
                - name: JOB  # its name ends with the period
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
              command:
                - bash
                - -euc
                - |
                  period=${JOB#xdeepfm-train-}
                  period=${period^^}
                  # A pod that is replaced after the others have finished must not wait for them.
                  next=`xdeepfm retrain "$CONFIG" --date "$period" --next`
                  [ "$next" = train ] || exit 0
                  is_first=0
                  [ "$JOB_COMPLETION_INDEX" != 0 ] || is_first=1
                  host=${RENDEZVOUS_HOST:-$JOB-0.xdeepfm-train}
                  # A pod's name is published some time after it starts.
                  for _ in {1..120}; do getent hosts "$host" >/dev/null && break; sleep 5; done
                  exec python -m xdeepfm.jobs.torchrun --nnodes=2 --nproc-per-node="$RANKS_PER_NODE" \
                    --rdzv-backend=c10d --rdzv-id="$JOB" --rdzv-endpoint="$host:$RENDEZVOUS_PORT" \
                    --rdzv-conf="is_host=$is_first" ${TORCHRUN_OPTIONS:-} \
                    -m xdeepfm.jobs.retrain "$CONFIG" --date "$period" --stage train
              # A node that runs short evicts, with no grace, the pods that use more than they
              # requested. Memory must also hold /dev/shm and a copy of the pod's part of a
              # checkpoint. The disk must hold that part's draft.
              resources:
                requests: {cpu: "32", memory: 256Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: 8}
                limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: 8}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
                - {name: scratch, mountPath: /scratch}
          volumes:
            - name: shm
              emptyDir: {medium: Memory}
            - name: scratch
              emptyDir: {}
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
# Delete this job if the config has no joins or aggregates.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: xdeepfm-refresh
spec:
  schedule: "*/10 * * * *"  # as often as the config's data.refresh
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0  # the next refresh counts whatever this one did not
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
            - name: refresh
              image: xdeepfm
              envFrom:
                - configMapRef: {name: xdeepfm}
                - secretRef: {name: xdeepfm-storage}
              command: [bash, -euc, 'exec xdeepfm refresh "$CONFIG"']
              resources:
                requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 20Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
          volumes:
            - name: scratch
              emptyDir: {}
---
# Lets xdeepfm-retrain run the training job. Whoever may create jobs can use any Secret of the
# namespace, so give these jobs a namespace of their own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: xdeepfm-retrain
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: xdeepfm-retrain
rules:
  - {apiGroups: [batch], resources: [cronjobs], resourceNames: [xdeepfm-train], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods, pods/log], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: xdeepfm-retrain
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: xdeepfm-retrain}
subjects:
  - {kind: ServiceAccount, name: xdeepfm-retrain}
