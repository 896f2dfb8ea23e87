"""The time to plan 400 fields for 64 GPUs, over that for 40."""

import time

from harness import Verdict, verdict


def seconds(fields: int) -> float:
    """Times the sharding plan of `xdeepfm plan`, for tables of 10 to 10 million rows."""
    import xdeepfm
    from xdeepfm.pipelines.training.distributed.sizing import Cluster, SizedModel

    features = {
        f"f{n}": {"hash_buckets": int(10 ** (1 + 6 * (n % 40) / 39))} for n in range(fields)
    }
    tree = {"features": features, "model": {"dim": 32}, "train": {"batch_size": 65_536}}
    config, times = xdeepfm.load_config(tree), []
    for _ in range(2):
        start = time.process_time()
        SizedModel.largest(config).place(Cluster(64, 8, 80e9, 2e12))
        times.append(time.process_time() - start)
    print(f"  {fields} fields: {min(times):.2f} s", flush=True)
    return min(times)


def growth() -> list[Verdict]:
    return [verdict("Planning 400 fields over 40", seconds(400) / seconds(40), most=12)]
