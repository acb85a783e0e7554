# Two whole cards. They are always the best-linked pair; numa-bind waits rather than cross NUMA nodes.
apiVersion: v1
kind: Pod
metadata:
  name: linked
  annotations:
    nvidia.com/numa-bind: "true"
    nvidia.com/use-gputype: A100
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpu: 2
