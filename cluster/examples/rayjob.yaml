# Written by `xrt cluster kuberay` for 1 x v6e 4x4: 4 hosts of 4 chips.
# With CLUSTER and ZONE set, this makes the nodes that it needs:
#   gcloud container node-pools create tpu-v6e-4x4-0 --cluster "$CLUSTER" --location "$ZONE" \
#     --machine-type ct6e-standard-4t --num-nodes 4 --tpu-topology 4x4
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: "xrt-accept"
spec:
  entrypoint: "python -m xrt run accept out=gs://my-bucket/accept resume=true pod.accelerator=v6e pod.topology=4x4 pod.slices=1"
  # Each retry gets a new cluster, where resume=true carries on from what `out` holds.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  # Time for the submitter to fetch the end of the log.
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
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
    workerGroupSpecs:
      # A replica is a slice. GKE and its Ray webhook set the variables that become each host's ray.io/tpu-* labels.
      - groupName: tpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        numOfHosts: 4
        rayStartParams: {}
        template:
          spec:
            nodeSelector:
              "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice"
              "cloud.google.com/gke-tpu-topology": "4x4"
            containers:
              - name: ray-worker
                image: "registry.example/xrt-pod:1"
                # No limit on CPU or memory: a throttled host would be measured as a slow one.
                resources:
                  requests: {google.com/tpu: "4", cpu: "8", memory: 32Gi}
                  limits: {google.com/tpu: "4"}
