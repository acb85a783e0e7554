# Any card but the one that nvidia-smi calls 0. For ids, write nouse-gpuuuid.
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
