# The smallest MIG instance with at least 8000 MiB. On a card in `mig` mode it is cut for the pod.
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
