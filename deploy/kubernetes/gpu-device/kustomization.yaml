apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../device]
images:
  - {name: fedkeel-client, newName: fedkeel-client-cuda}
patches:
  - target: {kind: StatefulSet}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/resources/limits, value: {nvidia.com/gpu: 1}}
