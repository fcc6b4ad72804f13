"""sglang_loads.py FOLDER: GiB/s into SGLang's host pool, lookup included, each by the path that SGLang uses for it."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from sglang_driver import PAGE, backend, launch, pool, tokens
from tiny_models import model

ROUNDS, PAGES = 7, 128


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(folder: str) -> None:
    launch(model(Path(folder, "model")), load_format="dummy")
    # 2 MiB a page, as for Llama 3 8B.
    host = pool("page_first", layers=32, heads=8, width=128, pages=PAGES)
    host.kv_buffer.view(torch.int16).random_(1, 0x7F80)
    keys, indices = [f"{page:064x}" for page in range(PAGES)], tokens(range(PAGES))
    extra = {"backend_name": "ferry", "module_path": "ferry.sglang", "class_name": "FerryStorage", "interface_v1": 1}
    options = {"url": f"cache://{folder}/ours", "max_bytes": "1GiB", "namespace": "random"}
    ours = backend("dynamic", extra | {"ferry": options}, host)
    theirs = backend("file", {"file_storage_path": f"{folder}/theirs"}, host)

    def pages() -> list[torch.Tensor]:
        return [host.get_data_page(page * PAGE, flat=True) for page in range(PAGES)]

    expected = [page.clone() for page in pages()]
    assert all(ours.batch_set_v1(keys, indices)) and theirs.batch_set(keys, expected)

    def load_ours() -> None:
        assert ours.batch_exists(keys) == PAGES and all(ours.batch_get_v1(keys, indices))

    def load_theirs() -> None:
        assert theirs.batch_exists(keys) == PAGES
        for page, data in enumerate(theirs.batch_get(keys, [host.get_dummy_flat_data_page() for _ in keys])):
            host.set_from_flat_data_page(page * PAGE, data)

    rates: dict[str, list[float]] = {"ferry": [], "cold": [], "file": []}
    for _ in range(ROUNDS):
        for name, load in ("ferry", load_ours), ("cold", load_theirs), ("file", load_theirs):
            if name == "cold":
                drop_from_page_cache(Path(folder, "theirs"))
            host.kv_buffer.zero_()
            start = time.perf_counter()
            load()
            rates[name].append(PAGES * expected[0].nbytes / (1 << 30) / (time.perf_counter() - start))
            assert all(map(torch.equal, pages(), expected))
    print(json.dumps({name: statistics.median(each) for name, each in rates.items()}))


main(*sys.argv[1:])
