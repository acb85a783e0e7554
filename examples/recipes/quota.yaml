# The namespace may book 16000 MiB in total. This pod needs 2 × 9000 MiB, so it stays pending.
apiVersion: v1
kind: Namespace
metadata:
  name: research
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpus
  namespace: research
spec:
  hard:
    limits.nvidia.com/gpumem: 16000
    limits.nvidia.com/gpucores: 100
---
apiVersion: v1
kind: Pod
metadata:
  name: greedy
  namespace: research
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpu: 2
          nvidia.com/gpumem: 9000
