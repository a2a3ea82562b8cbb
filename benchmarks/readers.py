"""Times each reader on a file of several gigabytes: `python benchmarks/readers.py [GIGABYTES]`.

Each file is written to a temporary directory and deleted after its measurement. Its page cache is dropped first.
"""

import csv
import gzip
import io
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from compression import zstd
from pyarrow import parquet
from transformers import AutoTokenizer

from geomcallback.data.documents import BUILTIN_TEXT_DIRECTORY, DocumentReader
from geomcallback.data.tokenizer import Tokenizer

DOCUMENT_COUNT, DOCUMENT_LENGTH = 64, 2048
TEXTS = [path.read_text() for path in sorted(BUILTIN_TEXT_DIRECTORY.iterdir())] * 64  # 6 MB


def write_repeated(path: Path, size: int, block: bytes, prefix: bytes = b"", suffix: bytes = b"") -> None:
    with path.open("wb") as file:
        file.writelines([prefix, *[block] * -(-size // len(block)), suffix])


def write_table(path: Path, size: int, open_writer: Callable, **options: object) -> None:
    table = pa.concat_tables([pa.table({"text": TEXTS})] * 80)  # one Parquet row group of 500 MB
    with open_writer(path, table.schema, **options) as writer:
        for _ in range(-(-size // table.nbytes)):
            writer.write_table(table)


def write_file(path: Path, size: int) -> None:
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
    ids = np.random.default_rng(0).integers(2, 50_000, 2**22, np.uint16).tobytes()
    match path.suffix:
        case ".txt":
            write_repeated(path, size, "".join(TEXTS).encode())
        case ".jsonl":
            write_repeated(path, size, lines)
        case ".gz":
            write_repeated(path, size, gzip.compress(lines))
        case ".zst":
            write_repeated(path, size, b"".join(map(zstd.compress, lines.splitlines(True))))
        case ".json":
            write_repeated(path, size, lines.replace(b"\n", b","), b"[", b'{"text": ""}]')
        case ".csv":
            csv.writer(buffer := io.StringIO()).writerows(enumerate(TEXTS))
            write_repeated(path, size, buffer.getvalue().encode(), b"id,text\r\n")
        case ".parquet":
            write_table(path, size, parquet.ParquetWriter, compression=None, use_dictionary=False, write_batch_size=64)
        case ".arrow":
            write_table(path, size, pa.ipc.new_stream)
        case ".npy":
            header = {"descr": "<u2", "fortran_order": False, "shape": (size // 2,)}
            np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
            write_repeated(path, size, ids, buffer.getvalue())
        case ".bin":
            write_repeated(path, size, ids)


def read_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def time_reader(path: Path, tokenizer: Tokenizer) -> dict[str, float]:
    """Read in a forked process, whose peak memory starts at its current size."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def read_documents() -> None:
        reader = DocumentReader(tokenizer, DOCUMENT_LENGTH, DOCUMENT_COUNT, token_dtype="uint16")
        list(reader.read(TEXTS[:1]))
        initial_memory, start_time = read_peak_memory(), time.perf_counter()
        document_count = len(list(reader.read(path)))
        seconds, megabytes = time.perf_counter() - start_time, (read_peak_memory() - initial_memory) / 1e6
        sender.send({"documents": document_count, "seconds": round(seconds, 3), "added_megabytes": round(megabytes)})

    process = multiprocessing.get_context("fork").Process(target=read_documents)
    process.start()
    process.join()
    return {"gigabytes": round(path.stat().st_size / 1e9, 1), **(receiver.recv() if receiver.poll() else {})}


def main() -> None:
    size = int(float(sys.argv[1] if len(sys.argv) > 1 else 3) * 1e9)
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained("EleutherAI/pythia-14m"))
    for suffix in ("txt", "jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "arrow", "npy", "bin"):
        with tempfile.TemporaryDirectory() as directory:
            write_file(path := Path(directory, f"corpus.{suffix}"), size)
            print(json.dumps({"format": suffix, **time_reader(path, tokenizer)}), flush=True)


if __name__ == "__main__":
    main()
