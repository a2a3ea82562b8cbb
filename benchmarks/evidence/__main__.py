"""Trains the runs behind docs/evidence.md, and prints its tables.

python -m benchmarks.evidence                       the tables, from the stored runs
python -m benchmarks.evidence 'tune/*' 'report/*'   first trains these runs, one on each core
python -m benchmarks.evidence 'large/*'             models of 10M to 100M parameters, on a CUDA device
"""

import argparse
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from fnmatch import fnmatch

import torch

from benchmarks.evidence.catalog import build_catalog
from benchmarks.evidence.storage import load_runs, store_run


def estimate_cost(spec):
    tokens = (spec.steps + spec.pretraining_steps) * (300 + spec.batch_size * spec.sequence_length)
    return tokens * spec.hidden_size * (1 + bool(spec.dense_protocol))


def train_runs(specs, worker_count):
    from benchmarks.evidence.corpora import load_training_ids
    from benchmarks.evidence.training import get_tokenizer_name, train

    logging.getLogger("geomcallback").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    small = sorted((spec for spec in specs if spec.half != "large"), key=estimate_cost, reverse=True)
    for name in {get_tokenizer_name(spec) for spec in small}:  # before the fork, so that workers share them
        load_training_ids("prose", name), load_training_ids("code", name)
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork")) as pool:
        futures = {pool.submit(train, spec, "cpu"): spec for spec in small}
        for future in as_completed(futures):
            if error := future.exception():
                print(f"{futures[future].name} failed: {error!r}", flush=True)
            else:
                store_run(future.result())
                print(f"{futures[future].name}: {future.result()['seconds']:.0f} s", flush=True)
    for spec in specs:
        if spec.half == "large":
            store_run(run := train(spec, "cuda"))
            print(f"{spec.name}: {run['seconds']:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="the names of the runs to train")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--missing", action="store_true", help="skip the runs that are stored")
    parser.add_argument("--simulations", type=int, default=20, help="simulated curves of each shape")
    options = parser.parse_args()
    chosen = [
        spec
        for name, spec in build_catalog().items()
        if any(fnmatch(name, pattern) for pattern in options.patterns)
        and not (options.missing and name in load_runs(spec.half))
    ]
    if options.patterns:
        train_runs(chosen, options.workers)
    else:
        from benchmarks.evidence.tables import print_tables

        print_tables(options.simulations)
