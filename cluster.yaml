# An autoscaling AWS cluster: a small CPU head that stays up, and spot GPU workers that come and go with the jobs.
#
# Before `ray up cluster.yaml`, make an EFS file system in the region, let this cluster's security group reach it on
# port 2049, and put its id in place of fs-00000000 below. Then, with `ray dashboard cluster.yaml` running:
#
#   ray job submit --working-dir . -- python jobs/train_lm.py --gpu --workers 1 8 --storage /mnt/shared/runs
cluster_name: raysample
max_workers: 8
upscaling_speed: 2.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false # Spot instances cannot be stopped.

auth:
  ssh_user: ubuntu

docker:
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options:
    - --volume /mnt/shared:/mnt/shared
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  # On demand: the driver, the coordinator and the rows of materialised Datasets live here.
  head:
    min_workers: 0
    max_workers: 0
    resources: { CPU: 8 }
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200, VolumeType: gp3 }
  gpu_spot:
    min_workers: 0
    max_workers: 8
    resources: { CPU: 8, GPU: 1 }
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: { MarketType: spot }
      BlockDeviceMappings: *disk

# Checkpoints and journals must be on storage that outlives every node. An s3:// URI for --storage does as well.
initialization_commands:
  - sudo apt-get update && sudo apt-get install --yes nfs-common
  - >-
    sudo mkdir -p /mnt/shared &&
    (mountpoint -q /mnt/shared ||
    sudo mount -t nfs4 -o nfsvers=4.1,hard,timeo=600,retrans=2,noresvport fs-00000000.efs.us-west-2.amazonaws.com:/ /mnt/shared)
  - sudo install -d -o 1000 /mnt/shared/runs # The user that Ray's images run as.

# Run `ray up` from the root of the checkout.
file_mounts:
  /home/ray/raysample: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install --constraint /home/ray/raysample/constraints.txt /home/ray/raysample

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
