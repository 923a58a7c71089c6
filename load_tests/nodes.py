"""`serve run` on a local cluster of several nodes with declared GPUs. Usage: nodes.py NODES_AS_JSON CONFIG"""

import json
import sys

import ray
from ray.cluster_utils import Cluster
from ray.serve.scripts import cli

nodes = json.loads(sys.argv[1])
config = sys.argv[2]
cluster = Cluster()
try:
    for node in nodes:
        cluster.add_node(**{"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False} | node)
    cli.main(["run", "--address", cluster.address, config], standalone_mode=False)
finally:
    ray.shutdown()
    cluster.shutdown()
