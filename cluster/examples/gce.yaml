# Written by `xrt cluster gce` for 1 x v6e 4x4: 4 hosts of 4 chips.
# Run `ray up` on it from the root of a clone of xrt, which every machine installs.
cluster_name: "xrt"
auth_mode: token
provider:
  type: gcp
  project_id: "my-project"
  region: "us-east5"
  availability_zone: "us-east5-b"
auth:
  ssh_user: ubuntu

# To the launcher a worker is a whole slice, and it runs each command on all of the slice's hosts.
max_workers: 1
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  slice:
    min_workers: 1
    max_workers: 1
    # Of each host. Ray reads the ray.io/tpu-* labels from the VM's metadata.
    resources: {TPU: 4}
    node_config:
      acceleratorType: v6e-16
      runtimeVersion: "v2-alpha-tpuv6e"

# Not the whole clone: the launcher reads every file that is mounted, ignored or not.
# Its warning about mounting single files concerns Docker, which is not used here.
file_mounts:
  ~/xrt-source/xrt: xrt
  ~/xrt-source/conf: conf
  ~/xrt-source/pipelines: pipelines
  ~/xrt-source/cluster: cluster
  ~/xrt-source/pyproject.toml: pyproject.toml
  ~/xrt-source/constraints.txt: constraints.txt
  ~/xrt-source/README.md: README.md
rsync_exclude: [__pycache__]

# A list that is left out here is filled with Ray's defaults, which install another Ray and end every Ray process.
initialization_commands: []
setup_commands:
  # A new VM may still be updating itself, and holding apt's locks.
  - for try in $(seq 60); do sudo apt-get update && sudo apt-get install -y python3-pip && exit; sleep 10; done; exit 1
  # The VMs' own Python is too old. One version of uv gives one version of Python, which Ray insists on.
  - python3 -m pip install --upgrade --target ~/xrt-uv uv==0.13.15
  - test -d ~/xrt-env || ~/xrt-uv/bin/uv venv --managed-python --python 3.13 ~/xrt-env
  - >-
    cd ~/xrt-source && ~/xrt-uv/bin/uv pip install --python ~/xrt-env --constraint constraints.txt
    --reinstall-package xrt-pod '.[tpu,models]'
  - grep -q xrt-env ~/.bashrc || echo 'export PATH="$HOME/xrt-env/bin:$PATH"' >> ~/.bashrc
head_setup_commands:
  - ~/xrt-uv/bin/uv pip install --python ~/xrt-env --constraint ~/xrt-source/constraints.txt google-api-python-client
worker_setup_commands: []
head_start_ray_commands:
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379"
