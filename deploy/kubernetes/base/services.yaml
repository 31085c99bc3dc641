# The fleet's one URL.
apiVersion: v1
kind: Service
metadata:
  name: sandboxd
spec:
  selector:
    app.kubernetes.io/name: sandboxd
  ports:
    - name: http
      port: 7411
      targetPort: sandboxd
---
# A name for each replica, to scrape its metrics or read its audit trail.
apiVersion: v1
kind: Service
metadata:
  name: sandboxd-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: sandboxd
  ports:
    - name: http
      port: 7411
      targetPort: sandboxd
