# Replicas that follow the load. On the head node: serve run examples/ray-serve.yaml
# docs/replicas.md starts the cluster, and explains the figures.

proxy_location: HeadOnly  # a stream ends with its proxy, so none runs on a worker
http_options:
  host: 127.0.0.1  # 0.0.0.0 opens it to other machines: set LONGSTRIDE_API_KEY on the head node first
  port: 8000

applications:
  - name: longstride
    route_prefix: /
    import_path: longstride.cluster:build_app
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      threads: 4  # for each replica, which reserves as many CPUs
      context: 8192
      cache_memory: 2GB
      max_queue: 256
    deployments:
      - name: Engine
        graceful_shutdown_timeout_s: 60  # answers that outlast it move to another replica
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 8  # past this, a larger batch mostly makes each answer slower
          upscale_delay_s: 15
          downscale_delay_s: 600  # a replica's prefix cache goes with it
