# Parley on KubeRay 1.7 or later: a head, two ingress pods and two CPU workers. See docs/deploying.md, also for GPUs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: parley-cache
spec:
  accessModes: [ReadWriteMany]  # all ingresses and workers share it, and during an upgrade so do two clusters
  resources:
    requests: {storage: 50Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: parley
spec:
  # After an upgrade the old cluster gets no new connections, and its calls have this long to end.
  rayClusterDeletionDelaySeconds: 3600
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      name: parley
    spec:
      # Only an ingress answers gRPC. A named target port leaves out the pods that do not declare it.
      ports:
        - {name: serve-http, port: 8000, targetPort: http}
        - {name: serve-grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}

  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000

    controller_options:
      runtime_env:
        env_vars: &processes  # as in serve_config.yaml, which explains them
          __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: parley.processes.prepare
          RAY_worker_niceness: "0"

    applications:
      - name: parley
        import_path: parley.serve:build
        runtime_env:
          env_vars: *processes
        # Each pod offers one unit of its group's resource, so it holds one replica and has no room for a surge.
        deployments:
          - name: Ingress
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
            max_surge_percent: 0
          - name: Worker
            ray_actor_options: {num_cpus: 4, num_gpus: 0, resources: {worker: 1}}
        args:
          grpc: {host: 0.0.0.0, port: 8001}
          ingress: {replicas: 2, drain_seconds: 3600}
          # `threads` is given because the application may be built before the workers' pods have joined.
          workers: {replicas: 2, device: cpu, threads: 4, surge: false}
          models:
            llm:
              task: generate
              source: HuggingFaceTB/SmolLM2-360M-Instruct
              aliases: [ensemble, tensorrt_llm_bls]
              exclude_input_in_output: true
            asr:
              task: transcribe
              source: nvidia/parakeet-tdt-0.6b-v3
              aliases: [kaldi_online, nova-3, nova-3-general, whisper-1, gpt-4o-transcribe-diarize]
            tts:
              task: speak
              source: rhasspy/piper-voices
              voices: [en_US-ljspeech-medium]  # public domain; see docs/voice.md
              aliases: [tts-1, tts-1-hd, gpt-4o-mini-tts]

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # for Ray's own ports, through which anyone could otherwise run code
    # KubeRay never passes a changed count of pods to a running cluster, so Ray's autoscaler adds one for each replica.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      securityContext: &confined
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: &image registry.example.com/parley:cpu
              env:
                - &keys  # on every pod, since Serve may build the application on any
                  name: PARLEY_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: parley-keys, key: keys}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                # Unused here, but the Service gets only the `serve` and `serve-*` ports that the head declares.
                # For one named plain `serve`, KubeRay would drop the target above and send calls through the workers.
                - {name: serve-http, containerPort: 8000}
                - {name: serve-grpc, containerPort: 8001}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              securityContext: *confined
              startupProbe: &ray-starts
                httpGet: &ray-health {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 30
              livenessProbe: &ray-is-up
                httpGet: *ray-health
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe: *ray-is-up

    workerGroupSpecs:
      - groupName: ingress
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {num-cpus: "0", resources: '"{\"ingress\": 1}"'}
        template:
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 3930
            containers:
              - name: ray
                image: *image
                env:
                  - *keys
                  # How long Ray drains the pod after SIGTERM: five minutes for a successor, and then `drain_seconds`.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "3900"}
                ports:
                  - {name: http, containerPort: 8000}
                  - {name: grpc, containerPort: 8001}
                resources:
                  # The disk is for audio that arrives ahead of the recogniser.
                  limits: {cpu: "2", memory: 4Gi, ephemeral-storage: 12Gi}
                securityContext: *confined
                startupProbe: *ray-starts
                livenessProbe: *ray-is-up
                # Open only while this pod's own ingress is up and not draining. gRPC's health check asks for every model,
                # so with it one model that restarts would take all ingresses out of the Service.
                readinessProbe:
                  tcpSocket: {port: grpc}
                  periodSeconds: 2
                  failureThreshold: 1
                volumeMounts: &cache-mount  # for the words that stored lattices refer to
                  - {name: cache, mountPath: /cache}
            volumes: &cache
              - name: cache
                persistentVolumeClaim: {claimName: parley-cache}

      - groupName: worker
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {resources: '"{\"worker\": 1}"'}
        template:
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 3930
            containers:
              - name: ray
                image: *image
                env:
                  - *keys
                  # The worker serves until a successor has loaded its models. The pod's proxy may carry calls too.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "3900"}
                resources:
                  limits: {cpu: "4", memory: 12Gi}
                securityContext: *confined
                startupProbe: *ray-starts
                livenessProbe: *ray-is-up
                readinessProbe: *ray-is-up
                volumeMounts: *cache-mount
            volumes: *cache
