# A CloudFormation template of the IAM roles for cluster.yaml and jobs/kuberay.yaml. See docs/aws.md.
AWSTemplateFormatVersion: "2010-09-09"
Description: Lets the nodes of a Ray cluster use one S3 bucket, and its head start and end workers.

Parameters:
  Bucket:
    Type: String
    Description: The name of an existing bucket, for the runs and the data.

Resources:
  BucketPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: { Fn::Sub: "arn:aws:s3:::${Bucket}" }
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: { Fn::Sub: "arn:aws:s3:::${Bucket}/*" }

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: raysample-worker
      ManagedPolicyArns: [{ Ref: BucketPolicy }]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: ec2.amazonaws.com }
            Action: [sts:AssumeRole]
          - Effect: Allow
            Principal: { Service: pods.eks.amazonaws.com }
            Action: [sts:AssumeRole, sts:TagSession]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: raysample-head
      ManagedPolicyArns: [{ Ref: BucketPolicy }]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: ec2.amazonaws.com }
            Action: [sts:AssumeRole]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances, ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
              # To start a worker with its profile.
              - Effect: Allow
                Action: [iam:PassRole]
                Resource: { Fn::GetAtt: [WorkerRole, Arn] }
              # EC2 looks the machine image up with the caller's rights.
              - Effect: Allow
                Action: [ssm:GetParameters]
                Resource: arn:aws:ssm:*::parameter/aws/service/deeplearning/*
              # An account's first spot request makes this role.
              - Effect: Allow
                Action: [iam:CreateServiceLinkedRole]
                Resource: "*"
                Condition: { StringEquals: { iam:AWSServiceName: spot.amazonaws.com } }

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { InstanceProfileName: raysample-worker, Roles: [{ Ref: WorkerRole }] }

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { InstanceProfileName: raysample-head, Roles: [{ Ref: HeadRole }] }
