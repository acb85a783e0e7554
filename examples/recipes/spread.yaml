# Each replica goes to the emptiest card of the emptiest node.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spread
spec:
  replicas: 2
  selector:
    matchLabels: {app: spread}
  template:
    metadata:
      labels: {app: spread}
      annotations:
        hami.io/node-scheduler-policy: spread
        hami.io/gpu-scheduler-policy: spread
    spec:
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, inf]
          resources:
            limits:
              nvidia.com/gpumem: 4000
