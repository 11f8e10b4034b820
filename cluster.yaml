# An autoscaling AWS cluster: a head that stays up, and spot GPU and CPU workers that come and go with the jobs.
# docs/aws.md has the steps. Make the two IAM profiles with jobs/aws_roles.yaml first. Nothing here needs filling in.
cluster_name: raysample
max_workers: 12
upscaling_speed: 2.0
idle_timeout_minutes: 5
auth_mode: token # `ray up` sends ~/.ray/auth_token to the head, which sends it to the workers.

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # Spot instances cannot be stopped.

auth:
  ssh_user: ubuntu

docker:
  # Keep `image`: with only `head_image` and `worker_image`, the autoscaler cannot set up a worker.
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray
  disable_automatic_runtime_detection: true # The GPU nodes ask for their GPUs below.
  run_options:
    - --volume /opt/dlami/nvme/raysample:/cache
    - --env RAYSAMPLE_CACHE_DIR=/cache
    - --env RAY_grpc_client_keepalive_time_ms=30000 # Notices sooner that a task's node is cut off.
    # Ray's own choice just fits its object store, which takes 30% of the memory. DataLoaders and NCCL need more.
    - --shm-size 20g
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  # On demand: the driver, the coordinator and the rows of materialised Datasets live here.
  head:
    min_workers: 0
    max_workers: 0
    resources: { CPU: 0 } # Keeps training workers and Ray Data's tasks away from them.
    node_config:
      InstanceType: m6id.2xlarge
      IamInstanceProfile: { Name: raysample-head }
      # The newest Deep Learning Base AMI of the region. torch 2.13 from PyPI is built for CUDA 13, and needs driver 580.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &root_volume
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200, VolumeType: gp3 }
  gpu_spot:
    min_workers: 0
    max_workers: 8
    resources: { CPU: 8, GPU: 1 }
    docker:
      worker_image: rayproject/ray:2.61.0-py311-gpu
      worker_run_options: [--gpus all]
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: { MarketType: spot }
      IamInstanceProfile: { Name: raysample-worker }
      ImageId: *image
      BlockDeviceMappings: *root_volume
  # For Ray Data.
  cpu_spot:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 16 }
    node_config:
      InstanceType: c6id.4xlarge
      InstanceMarketOptions: { MarketType: spot }
      IamInstanceProfile: { Name: raysample-worker }
      ImageId: *image
      BlockDeviceMappings: *root_volume

# The AMI mounts the instance's own NVMe disks while it boots, which may end after SSH has come up.
initialization_commands:
  - >-
    timeout 120 sh -c 'until mountpoint -q /opt/dlami/nvme; do sleep 2; done' ||
    echo 'No NVMe disk is mounted, so the cache is on the root volume.'
  - sudo install -d -o 1000 /opt/dlami/nvme/raysample # The user that Ray's images run as.

# Run `ray up` from the root of the checkout.
file_mounts:
  /home/ray/checkout: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install --no-cache-dir --constraint /home/ray/checkout/constraints.txt /home/ray/checkout

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  # Ray does not look for EC2's notice by itself. See docs/faults.md.
  - nohup setsid --fork python /home/ray/checkout/jobs/spot_notice.py </dev/null >/tmp/spot_notice.log 2>&1
