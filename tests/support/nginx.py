"""nginx on loopback, as an origin that is faster than its clients."""

import grp
import os
import pwd
import socket
from collections.abc import Sequence
from pathlib import Path

from . import tools
from .processes import Server


class Nginx(Server):
    """`servers` is the text of the server blocks, one of which listens on `port`. Its one process runs on `cpus`."""

    def __init__(self, folder: Path, port: int, servers: str, cpus: Sequence[int] = ()):
        program = tools.conda("nginx", "nginx=1.31.1") / "bin" / "nginx"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "nginx.pid").unlink(missing_ok=True)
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
        # Where the kernel's default is BBR, pacing on loopback takes nginx's whole core and it becomes the bottleneck.
        # nginx has no setting for that, but takes over a listening socket that is named in this variable.
        with socket.create_server(("127.0.0.1", port), backlog=1024, reuse_port=True) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            listener.setblocking(False)
            self.inherited_fds = [listener.fileno()]
            command = [program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
            super().__init__(command, (folder / "nginx.pid").exists, {"NGINX": f"{listener.fileno()};"})
        if cpus:
            os.sched_setaffinity(self.process.pid, cpus)
