# The image of jobs/kuberay.yaml. Its context is the root of the checkout. See docs/kubernetes.md.
FROM rayproject/ray:2.61.0-py311-gpu
COPY --chown=ray . /home/ray/checkout
RUN pip install --no-cache-dir --constraint /home/ray/checkout/constraints.txt /home/ray/checkout
