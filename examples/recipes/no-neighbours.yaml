# Part of the memory, on a card that no other pod may join.
apiVersion: v1
kind: Pod
metadata:
  name: alone
  annotations:
    hami.io/gpu-scheduler-policy: mutex
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpumem: 8000
