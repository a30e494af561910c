"""What `rbtool benchmark` runs."""

import json
import sys

from rbtool.jobs.benchmark import benchmark

print(json.dumps(benchmark(int(sys.argv[1]))))
