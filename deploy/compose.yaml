# docker compose -f deploy/compose.yaml up --build
# Three devices train the `fedkeel init` project under TLS. Grafana is at http://127.0.0.1:3000.
name: fedkeel

x-client-image: &client-image
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    target: client
    args: [TORCH_INDEX]

x-daemon: &daemon
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-device: &device
  <<: [*client-image, *daemon]
  depends_on:
    server: {condition: service_healthy}
  entrypoint:
    - sh
    - -c
    - FEDKEEL_INVITATION="$$(cat "$$0.txt")" exec fl-client --data "data/$$0"
  environment:
    FEDKEEL_SERVER: server:7070
    FEDKEEL_APP: app:app
    FEDKEEL_METRICS: 0.0.0.0:9471
    FEDKEEL_STAY: "true"
    FEDKEEL_MODEL_OUT: /state/model.safetensors
    TZ: ${TZ:-}  # FEDKEEL_WINDOW needs it.

services:
  prepare:
    <<: *client-image
    entrypoint: [sh, /prepare.sh]
    volumes: ["./prepare.sh:/prepare.sh:ro", "project:/work", "server:/state"]

  server:
    <<: *daemon
    build: {context: .., dockerfile: deploy/Dockerfile, target: server}
    depends_on:
      prepare: {condition: service_completed_successfully}
    environment:
      FEDKEEL_METRICS: 0.0.0.0:9470
    healthcheck:
      test: [CMD, fedkeel, status, /state]
      interval: 10s
    volumes: ["project:/work:ro", "server:/state"]

  north:
    <<: *device
    command: [north]
    volumes: ["project:/work:ro", "north:/state", "cache:/cache"]
  south:
    <<: *device
    command: [south]
    volumes: ["project:/work:ro", "south:/state", "cache:/cache"]
  east:
    <<: *device
    command: [east]
    volumes: ["project:/work:ro", "east:/state", "cache:/cache"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # To view only.
      # Grafana would otherwise call its makers' servers.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/federation.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

volumes: {project: {}, server: {}, north: {}, south: {}, east: {}, cache: {}, prometheus: {}}
