# Prefect on PostgreSQL, a worker, an S3 server and Dask workers. See docs/infra.md.
name: onnxmill

x-environment: &environment
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  DO_NOT_TRACK: "1"
  ONNXMILL_STORE: s3://onnxmill/store
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-onnxmill: &onnxmill
  build: {context: .., dockerfile: infra/Dockerfile}
  # Reaps child processes and passes SIGTERM on, so that a job saves its rows.
  init: true
  stop_grace_period: 1m
  restart: unless-stopped

x-recipes: &recipes ${RECIPES:-../configs}:/srv/recipes:ro

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 20
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.18
    # The master, volume and filer ports ask for no credentials, so they stay in the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -s3.config=/etc/seaweedfs/s3.json
    configs: [{source: s3-identities, target: /etc/seaweedfs/s3.json}]
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    restart: unless-stopped

  bucket:
    <<: *onnxmill
    command:
      - python
      - /opt/infra/create_bucket.py
      - onnxmill
      - --publisher=arn:aws:iam::000000000000:user/flows
      - --batch-worker=arn:aws:iam::000000000000:user/flows
      - --batch-worker=arn:aws:iam::000000000000:user/dask
    environment:
      <<: *environment
      AWS_ACCESS_KEY_ID: admin
      AWS_SECRET_ACCESS_KEY: ${S3_ADMIN_SECRET:?set it in infra/.env}
      ONNXMILL_OUTAGE_SECONDS: "300"
    depends_on: [s3]
    restart: "no"

  prefect:
    <<: *onnxmill
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      <<: *environment
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres:5432/prefect
      # In memory, a restart would forget which runs hold the slots that the database counts.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      # For `prefect deployment run --watch`.
      PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED: "true"
      PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED: "true"
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_UI_URL: http://127.0.0.1:4200
    ports: ["127.0.0.1:4200:4200"]
    # The leases are kept here, and must outlive the container as the database does.
    volumes: [prefect-home:/home/onnxmill/.prefect]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:4200/api/health")
      interval: 10s
      start_period: 5m
    depends_on:
      postgres: {condition: service_healthy}

  deploy:
    <<: *onnxmill
    command:
      - sh
      - -c
      - >-
        (prefect work-pool inspect onnxmill > /dev/null
        || prefect work-pool create --type process onnxmill)
        && onnxmill up --pool onnxmill --configs /srv/recipes
    environment:
      <<: *environment
      ONNXMILL_WEBHOOK: ${ONNXMILL_WEBHOOK:-}
    volumes: [*recipes]
    depends_on:
      prefect: {condition: service_healthy}
    restart: "no"

  worker:
    <<: *onnxmill
    command: [prefect, worker, start, --pool, onnxmill, --limit, "2"]
    environment:
      <<: *environment
      AWS_ACCESS_KEY_ID: flows
      AWS_SECRET_ACCESS_KEY: ${S3_FLOWS_SECRET:?set it in infra/.env}
      HF_TOKEN: ${HF_TOKEN:-}
      # A worker that gives up on the server takes its container, and so its runs, with it.
      PREFECT_CLIENT_MAX_RETRIES: "8"
    volumes: [*recipes, worker-cache:/home/onnxmill/.cache]
    depends_on:
      bucket: {condition: service_completed_successfully}
      deploy: {condition: service_completed_successfully}

  # Whoever reaches the scheduler can run code on the workers, so its port is not published.
  dask-scheduler:
    <<: *onnxmill
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --dashboard-address, "127.0.0.1:0"]
    environment: *environment

  dask-worker:
    <<: *onnxmill
    command: [dask, worker, "tcp://dask-scheduler:8786", --nthreads, "1", --no-dashboard]
    environment:
      <<: *environment
      AWS_ACCESS_KEY_ID: dask
      AWS_SECRET_ACCESS_KEY: ${S3_DASK_SECRET:?set it in infra/.env}
    volumes: [dask-cache:/home/onnxmill/.cache]
    deploy:
      replicas: ${DASK_WORKERS:-2}
      # Each container takes itself for a machine, so it is told its share of this one.
      resources:
        limits: {cpus: "${DASK_WORKER_CPUS:-1}", memory: "${DASK_WORKER_MEMORY:-4g}"}
    depends_on: [dask-scheduler]

configs:
  # `flows` and `dask` may do only what the bucket's policy grants them.
  s3-identities:
    content: |
      {"identities": [
        {"name": "admin", "actions": ["Admin"],
         "credentials": [{"accessKey": "admin", "secretKey": "${S3_ADMIN_SECRET}"}]},
        {"name": "flows", "actions": [],
         "credentials": [{"accessKey": "flows", "secretKey": "${S3_FLOWS_SECRET}"}]},
        {"name": "dask", "actions": [],
         "credentials": [{"accessKey": "dask", "secretKey": "${S3_DASK_SECRET}"}]}
      ]}

volumes:
  postgres:
  prefect-home:
  s3:
  worker-cache:
  dask-cache:
