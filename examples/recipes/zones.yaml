# The replicas go to different zones, because topology spread ranks before packing.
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
