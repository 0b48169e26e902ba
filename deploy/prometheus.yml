# Scrapes a server started with --metrics 127.0.0.1:9470, and a client with 127.0.0.1:9471.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: fedkeel-server
    static_configs:
      - targets: ["127.0.0.1:9470"]
  - job_name: fedkeel-client
    static_configs:
      - targets: ["127.0.0.1:9471"]
