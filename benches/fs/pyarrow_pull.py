"""Downloads bucket/prefix with pyarrow, one whole file at a time, and prints the seconds that took."""

import os
import sys
import time
from pathlib import Path

from pyarrow import fs


def main(source: str, destination: str) -> None:
    started = time.perf_counter()
    s3 = fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region=os.environ["AWS_REGION"])
    for info in s3.get_file_info(fs.FileSelector(source, recursive=True)):
        if info.is_file:
            target = Path(destination, info.path.removeprefix(f"{source}/"))
            target.parent.mkdir(parents=True, exist_ok=True)
            with s3.open_input_file(info.path) as remote:
                target.write_bytes(remote.read())
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
