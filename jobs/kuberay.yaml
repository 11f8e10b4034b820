# A RayJob for KubeRay 1.7: a head that stays up, and GPU and CPU workers that scale up from none.
# docs/kubernetes.md has the steps. Put your image in place of my-registry/raysample, and your bucket for my-bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raysample # Give it access to the bucket. KubeRay adds what the autoscaler needs.
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train-lm
spec:
  entrypoint: raysample train --gpu --workers 1 8 --name train_lm --storage s3://my-bucket/runs
  # In this mode a lost head fails the job. Each retry gets a new cluster, and resumes from the last checkpoint.
  submissionMode: SidecarMode
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600 # Time to read the log, which goes with the head.
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # KubeRay makes a Secret, and gives it to every container that talks to Ray.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300

    # The driver, the coordinator and the rows of materialised Datasets live here.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Keeps training workers and Ray Data's tasks away from them.
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          serviceAccountName: raysample
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - { key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT] }
                      - { key: karpenter.sh/capacity-type, operator: NotIn, values: [spot] }
          containers:
            - name: ray-head
              image: &image my-registry/raysample:0.2.0
              env: &env
                - &cache_variable { name: RAYSAMPLE_CACHE_DIR, value: /cache }
                # Notices sooner that a task's node is cut off.
                - &keepalive_variable { name: RAY_grpc_client_keepalive_time_ms, value: "30000" }
              resources:
                requests: { cpu: "4", memory: 16Gi, ephemeral-storage: 80Gi }
                limits: { cpu: "4", memory: 16Gi }
              volumeMounts: &mounts
                - { name: cache, mountPath: /cache }
                - { name: shm, mountPath: /dev/shm }
          volumes: &volumes
            # A pod that writes more is evicted. The cache stops at 64 GiB, unless a loader sets cache_limit.
            - name: cache
              emptyDir: { sizeLimit: 80Gi }
            # For Ray's object store, DataLoaders and NCCL. It counts toward the container's memory.
            - name: shm
              emptyDir: { medium: Memory }

    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: raysample
            terminationGracePeriodSeconds: 110
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray-worker
                image: *image
                env:
                  - *cache_variable
                  - *keepalive_variable
                  # An evicted pod's time to save a checkpoint. Keep it below the grace period. See docs/faults.md.
                  - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "90" }
                resources:
                  requests: { cpu: "6", memory: 24Gi, ephemeral-storage: 80Gi, nvidia.com/gpu: "1" }
                  limits: { cpu: "6", memory: 24Gi, nvidia.com/gpu: "1" }
                volumeMounts: *mounts
            volumes: *volumes

      # For Ray Data.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: raysample
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  requests: { cpu: "6", memory: 12Gi, ephemeral-storage: 80Gi }
                  limits: { cpu: "6", memory: 12Gi }
                volumeMounts: *mounts
            volumes: *volumes
