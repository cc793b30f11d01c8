# docs/guides/deploy.md says how to start this, and what of it has been tested.
name: ulpwatch

x-settings: &settings
  ULPWATCH_DATABASE_URL: postgresql+psycopg://ulpwatch:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/ulpwatch
  ULPWATCH_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  ULPWATCH_STORAGE_URL: ${ULPWATCH_STORAGE_URL:-/var/lib/ulpwatch/tensors}
  ULPWATCH_DATA: /var/lib/ulpwatch
  ULPWATCH_LOG_FORMAT: json
  # Less than stop_grace_period, which leaves time to give unfinished cases back.
  ULPWATCH_SHUTDOWN_S: "45"

x-container: &container
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}

x-ulpwatch: &ulpwatch
  <<: *container
  build: .
  user: "10001:10001"
  init: true
  env_file: [{path: settings.env, required: false}]
  volumes: ["tensors:/var/lib/ulpwatch/tensors"]
  stop_grace_period: 60s
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *ulpwatch
  environment:
    <<: *settings
    ULPWATCH_HEALTH_FILE: /var/lib/ulpwatch/healthy
  # Docker's defaults refuse the namespaces and mounts that bubblewrap makes: see docs/explanation/security.md.
  security_opt: ["no-new-privileges:true", seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
  # Above what the sandboxes of all slots may start, or one kernel's forks would fail another's compiler.
  pids_limit: 16384
  healthcheck:
    test: [CMD-SHELL, "find /var/lib/ulpwatch/healthy -mmin -1 | grep -q ."]
    interval: 10s
    timeout: 5s
    start_period: 90s

services:
  api:
    <<: *ulpwatch
    command: [ulpwatch, serve, --host, 0.0.0.0, --port, "8000", --workers, "0"]
    environment:
      <<: *settings
      ULPWATCH_ADMIN_TOKEN: ${ULPWATCH_ADMIN_TOKEN:?set it in .env}
    ports: ["${LISTEN_ON:-127.0.0.1:8000}:8000"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/healthz"]
      interval: 10s
      timeout: 5s
      start_period: 30s

  worker:
    <<: *worker
    command: [ulpwatch, worker, --workers, "${SLOTS:-2}", --backend, c, --backend, python, --backend, command]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., args: {EXTRAS: "postgres,redis,s3,cuda"}}
    command: [ulpwatch, worker, --workers, "1", --backend, cuda]
    # NVIDIA's toolkit mounts over part of /proc. Linux then gives a sandbox its own /proc only if another
    # is mounted whole, and writable. The worker's user cannot enter /root, so it cannot reach this one.
    volumes: ["tensors:/var/lib/ulpwatch/tensors", "/proc:/root/proc"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  migrate:
    <<: *ulpwatch
    command: [ulpwatch, migrate]
    environment: *settings
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    <<: *container
    image: postgres:15-bookworm
    user: postgres
    shm_size: 256mb
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: ulpwatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    stop_grace_period: 60s
    healthcheck:
      # Over TCP, because the image's first start runs a passing server that has only a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=ulpwatch]
      interval: 5s
      timeout: 5s
      start_period: 60s

  redis:
    <<: *container
    image: redis:7-bookworm
    user: redis
    # It saves nothing, since a message only wakes a worker.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, -p, "6379", ping]
      interval: 5s
      timeout: 5s

volumes:
  database:
  tensors:
