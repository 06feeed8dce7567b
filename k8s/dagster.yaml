# The Dagster instance of a deployment.
telemetry: {enabled: false}
nux: {enabled: false}

storage:
  postgres:
    postgres_db:
      hostname: capprov-postgres
      db_name: dagster
      username: dagster
      password: {env: DAGSTER_PG_PASSWORD}
      params: {connect_timeout: 20, keepalives_idle: 30, tcp_user_timeout: 60000} # a lost node closes no connection
compute_logs: # on the volume, so that what a pod printed outlives it
  module: dagster._core.storage.local_compute_log_manager
  class: LocalComputeLogManager
  config: {base_dir: /shared/logs}
local_artifact_storage: # the lists of partitions that one step hands to the next
  module: dagster._core.storage.root
  class: LocalArtifactStorage
  config: {base_dir: /shared/dagster}

concurrency:
  runs:
    max_concurrent_runs: 32
run_monitoring:
  enabled: true
  poll_interval_seconds: 30
  start_timeout_seconds: 1200 # a node may have to start and pull the image
  free_slots_after_run_end_seconds: 60
run_retries: # of a run that lost its pod or the database; a step has retries of its own
  enabled: true
  max_retries: 10
  retry_on_asset_or_op_failure: false
retention:
  sensor: {purge_after_days: 7}

run_launcher:
  module: dagster_k8s.launcher
  class: K8sRunLauncher
  config:
    job_namespace: {env: CAPPROV_NAMESPACE}
    service_account_name: capprov-launcher
    instance_config_map: capprov-instance
    postgres_password_secret: capprov-postgres
    dagster_home: /etc/dagster
    resources: # of a run's pod; the study's compute section gives those of its steps
      requests: {cpu: 100m, memory: 512Mi, ephemeral-storage: 256Mi}
      limits: {memory: 4Gi, ephemeral-storage: 10Gi}
    run_k8s_config: # of both
      job_spec_config:
        ttl_seconds_after_finished: 3600
      pod_template_spec_metadata:
        annotations: # a run's pod looks idle, and evicting it to save a node would stop its GPU work
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      pod_spec_config:
        enable_service_links: false
        security_context:
          run_as_non_root: true
          run_as_user: 1000
          run_as_group: 1000
          fs_group: 1000
          fs_group_change_policy: OnRootMismatch
          seccomp_profile: {type: RuntimeDefault}
        volumes:
          - {name: tmp, empty_dir: {}}
          - {name: instance, config_map: {name: capprov-instance}}
          - {name: study, config_map: {name: capprov-study}}
          - {name: shared, persistent_volume_claim: {claim_name: capprov-shared}}
      container_config:
        env_from:
          - config_map_ref: {name: capprov-settings}
          - secret_ref: {name: capprov-credentials, optional: true}
        security_context:
          allow_privilege_escalation: false
          read_only_root_filesystem: true
          capabilities: {drop: [ALL]}
        volume_mounts:
          - {name: tmp, mount_path: /tmp}
          - {name: instance, mount_path: /etc/dagster}
          - {name: study, mount_path: /etc/capprov}
          - {name: shared, mount_path: /shared}
