"""cpprb's buffers on the same fields. Its samples are dicts of NumPy arrays."""

import json

import cpprb

from rbtool.buffers import workload as work


def steps(start, count):
    return {"_".join(key): rows for key, rows in work.make_steps(start, count).items()}


def filled(kind, **options):
    fields = {
        name: {"shape": rows.shape[1:] or 1, "dtype": rows.dtype}
        for name, rows in steps(0, 1).items()
    }
    buffer = kind(work.ROWS, fields, **options)
    for span in work.fill_ranges(work.ROWS):
        buffer.add(**steps(*span))
    return buffer


def uniform():
    buffer, batch = filled(cpprb.ReplayBuffer), steps(0, work.LARGE_WRITE)
    step = {name: rows[0] for name, rows in batch.items()}
    return {
        "uniform": lambda: buffer.sample(work.BATCH_SIZE),
        "add": lambda: buffer.add(**step),
        "extend": lambda: buffer.add(**batch),
    }


def prioritized():
    buffer, errors = filled(cpprb.PrioritizedReplayBuffer, alpha=work.ALPHA), work.make_errors()

    def sample_and_update():
        buffer.update_priorities(buffer.sample(work.BATCH_SIZE, work.BETA)["indexes"], errors)

    return {"prioritized": sample_and_update}


print(json.dumps(work.time_all(uniform()) | work.time_all(prioritized())))
