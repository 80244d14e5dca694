# A Deployment starts the job again however it ended, so an eviction cannot leave it down.
# To stop it for good, scale to 0; to hold it, use `offsets pause`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 1
  # A new run would fence the old one safely, but this lets the old one finish its batch.
  strategy:
    type: Recreate
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
    spec:
      # Above the job's drain_timeout, which is 1200 by default.
      terminationGracePeriodSeconds: 1230
      containers:
        - name: driver
          # Your image: Python, Java, offsets and the job.
          image: orders:1.0
          command: [python, orders.py, "kafka:9092", orders]
          env:
            - name: OFFSETS_STORE
              valueFrom:
                secretKeyRef: { name: orders, key: store }
          resources:
            requests: { cpu: "2", memory: 3Gi }
