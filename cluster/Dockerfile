# The image of every pod under KubeRay. From the root of a clone:
#   docker build --platform linux/amd64 --file cluster/Dockerfile --tag IMAGE .
FROM python:3.13-slim

# KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# Jobs start here, so a relative path means what it meant in the clone.
WORKDIR /opt/xrt
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt --editable '.[tpu,models]'
