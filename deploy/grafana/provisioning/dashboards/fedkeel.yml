apiVersion: 1
providers:
  - {name: Fedkeel, folder: Fedkeel, type: file, options: {path: /etc/grafana/dashboards}}
