# Each replica gets a fifth of whichever card it lands on. nvidia.com/gpu defaults to 1.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 3
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, inf]
          resources:
            limits:
              nvidia.com/gpumem-percentage: 20
              nvidia.com/gpucores: 20
