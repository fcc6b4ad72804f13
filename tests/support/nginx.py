"""nginx on loopback, as an origin that is faster than its clients."""

import grp
import os
import pwd
from collections.abc import Sequence
from pathlib import Path

from . import tools
from .processes import Server, accepts


class Nginx(Server):
    """`servers` is the text of the server blocks, one of which listens on `port`. Its one process runs on `cpus`."""

    def __init__(self, folder: Path, port: int, servers: str, cpus: Sequence[int] = ()):
        program = tools.conda("nginx", "nginx=1.31.1") / "bin" / "nginx"
        folder.mkdir(parents=True, exist_ok=True)
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        temp_paths = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
        user = f"user {pwd.getpwuid(0).pw_name} {grp.getgrgid(0).gr_name};" if os.geteuid() == 0 else ""
        (folder / "nginx.conf").write_text(f"""
            {user} daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
            events {{ worker_connections 4096; }}
            http {{
                {temp_paths}
                access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000; open_file_cache max=4096;
                {servers}
            }}
        """)
        super().__init__([program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"], lambda: accepts(port))
        if cpus:
            os.sched_setaffinity(self.process.pid, cpus)
