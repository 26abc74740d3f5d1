# Written by `xrt cluster kuberay` for 2 x v5p 2x2x4: 8 hosts of 4 chips.
# With CLUSTER and ZONE set, this makes the nodes that it needs:
#   gcloud container node-pools create tpu-v5p-2x2x4-0 --cluster "$CLUSTER" --location "$ZONE" \
#     --machine-type ct5p-hightpu-4t --num-nodes 4 --tpu-topology 2x2x4
#   gcloud container node-pools create tpu-v5p-2x2x4-1 --cluster "$CLUSTER" --location "$ZONE" \
#     --machine-type ct5p-hightpu-4t --num-nodes 4 --tpu-topology 2x2x4
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: "xrt"
spec:
  # KubeRay refuses authOptions without a version. This is the image's, from constraints.txt.
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        containers:
          - name: ray-head
            image: "registry.example/xrt-pod:1"
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {memory: 16Gi}
            volumeMounts:
              - name: results
                mountPath: "/results"
        volumes:
          - name: results
            persistentVolumeClaim:
              claimName: "results"
  workerGroupSpecs:
    # A replica is a slice. GKE and its Ray webhook set the variables that become each host's ray.io/tpu-* labels.
    - groupName: tpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      numOfHosts: 4
      rayStartParams: {}
      template:
        spec:
          nodeSelector:
            "cloud.google.com/gke-tpu-accelerator": "tpu-v5p-slice"
            "cloud.google.com/gke-tpu-topology": "2x2x4"
          containers:
            - name: ray-worker
              image: "registry.example/xrt-pod:1"
              # No limit on CPU or memory: a throttled host would be measured as a slow one.
              resources:
                requests: {google.com/tpu: "4", cpu: "8", memory: 32Gi}
                limits: {google.com/tpu: "4"}
