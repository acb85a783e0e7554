# Any card except the one that nvidia-smi numbers 0. To exclude a card by id, use nouse-gpuuuid.
apiVersion: v1
kind: Pod
metadata:
  name: by-index
  annotations:
    nvidia.com/nouse-gpuindexes: "0"
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpumem: 8000
