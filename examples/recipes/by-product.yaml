# An A100 or an H100, but not a PCIe one.
apiVersion: v1
kind: Pod
metadata:
  name: by-product
  annotations:
    nvidia.com/use-gputype: A100, H100
    nvidia.com/nouse-gputype: PCIe
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpumem: 8000
