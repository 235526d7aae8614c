"""Runs a Ray cluster of two nodes on loopback until its input closes: two_nodes.py CPUS GPUS."""

import sys

from ray.cluster_utils import Cluster

from stateline.executor.ray.session import confined

cpus, gpus = map(int, sys.argv[1:])
with confined():
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=cpus, num_gpus=gpus, include_dashboard=False)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
