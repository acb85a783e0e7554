# Kubernetes' own preferences count before packing does.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: zoned
spec:
  replicas: 2
  selector:
    matchLabels: {app: zoned}
  template:
    metadata:
      labels: {app: zoned}
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: zoned}
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, inf]
          resources:
            limits:
              nvidia.com/gpumem: 4000
