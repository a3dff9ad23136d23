# Executors belong to their driver pod, and that to the application, so all share one memory.
# A stuck executor is evicted, and the driver asks for another; a stuck driver is only recorded.
# With plain spark-submit, set instead:
#   --conf spark.kubernetes.driver.annotation.sidestep.dev/steering=enforce
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: pi
  annotations:
    sidestep.dev/steering: enforce
spec:
  type: Scala
  mode: cluster
  image: spark:4.0.0
  sparkVersion: 4.0.0
  mainClass: org.apache.spark.examples.SparkPi
  mainApplicationFile: local:///opt/spark/examples/jars/spark-examples.jar
  driver: {cores: 1, memory: 1g, serviceAccount: spark}
  executor: {instances: 4, cores: 1, memory: 2g}
