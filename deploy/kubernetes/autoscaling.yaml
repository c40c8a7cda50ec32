apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: banditstream
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: banditstream }
  # Never 0: reward windows close even when no request comes.
  minReplicaCount: 2
  # The partition count. More workers would be idle.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      # Each change of size is a rebalance, whose restore adds lag. The windows outlast it.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 300
          policies: [{ type: Pods, value: 2, periodSeconds: 600 }]
        scaleDown:
          stabilizationWindowSeconds: 3600
          policies: [{ type: Pods, value: 1, periodSeconds: 1800 }]
  triggers:
    # With no `topic`, this is the lag on all that the group reads: requests, rewards and forwards.
    - type: kafka
      metadata:
        bootstrapServers: kafka.kafka.svc:9092
        consumerGroup: shop.workers
        offsetResetPolicy: earliest
        # Per worker. Offsets are committed twice a second, so even a worker that keeps up
        # shows up to half a second of its traffic as lag.
        lagThreshold: "10000"
        # More workers do not help partitions whose offsets are stalled, as during a rescale.
        excludePersistentLag: "true"
