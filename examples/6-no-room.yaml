# After the other examples, no card has this much memory left. The pod stays pending, and its
# event says why.
apiVersion: v1
kind: Pod
metadata:
  name: latecomer
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 12000
