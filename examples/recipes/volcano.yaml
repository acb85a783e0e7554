# Volcano vGPU's resource names: a quarter of a GPU's memory and of its compute.
apiVersion: v1
kind: Pod
metadata:
  name: vgpu
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          volcano.sh/vgpu-number: 1
          volcano.sh/vgpu-memory-percentage: 25
          volcano.sh/vgpu-cores: 25
