# Part of an AMD GPU. Without gpucores, the pod would book all of the compute.
apiVersion: v1
kind: Pod
metadata:
  name: rocm
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          amd.com/gpu: 1
          amd.com/gpumem: 16384
          amd.com/gpucores: 25
