# tkestack's resource names: 25 % of a GPU, and 16 blocks of 256 MiB.
apiVersion: v1
kind: Pod
metadata:
  name: vcuda
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          tencent.com/vcuda-core: 25
          tencent.com/vcuda-memory: 16
