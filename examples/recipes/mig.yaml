# The smallest existing MIG instance with at least 8000 MiB. A Fleet has no instances, so
# `aliquot plan` cannot place this pod on fleet.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: slice
  annotations:
    nvidia.com/vgpu-mode: mig
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpumem: 8000
