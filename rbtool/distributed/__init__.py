"""All that uses Ray: the cluster, the collector and the remote buffer."""
