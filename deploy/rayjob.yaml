# Needs KubeRay 1.6 or later, the Secret untaught-ray-token, and the claims untaught-data and untaught-runs.
# See docs/deploy.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: untaught
spec:
  # --workers is the worker group's replicas times its GPUs.
  entrypoint: >-
    untaught pretrain /data/train --out /runs/mae-vit-h --config mae-vit-h
    --address auto --workers 16 --zero 1 --set cpus_per_worker=8
  # Each retry starts a new cluster and repeats the command, which resumes the run.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: untaught-ray-token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image untaught:0.6.0
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # Tracking goes to SQLite here, unless you add MLFLOW_TRACKING_URI.
                - {name: UNTAUGHT_HOME, value: /runs/.untaught}
                - {name: UNTAUGHT_CACHE, value: /cache}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: data, mountPath: /data, readOnly: true}
                - {name: runs, mountPath: /runs}
                - {name: cache, mountPath: /cache}
                - {name: shared-mem, mountPath: /dev/shm}
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: untaught-data, readOnly: true}
            - name: runs
              persistentVolumeClaim: {claimName: untaught-runs}
            # On the node's own disk, which needs room for `cache_size`.
            - name: cache
              emptyDir: {}
            # Counts against the pod's memory limit.
            - name: shared-mem
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                securityContext: *container-security
                env: *env
                resources:
                  requests: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
