"""What the tests and benchmarks share. Importing it keeps this process and its children away from real clouds."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FERRY_BUILD", ROOT / "build" / "dev")).resolve()
LIBRARY = BUILD / "lib" / "libferry.so.1"
PACKAGE = ROOT / "python"
sys.path.insert(0, str(PACKAGE))

# Installers need the user's own settings, such as a proxy.
USER_ENV = dict(os.environ)

for name in list(os.environ):
    if name.startswith(
        ("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "FERRY_LOG", "FERRY_VALKEY", "REQUESTS_CA")
    ) or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ.update(
    FERRY_LIBRARY=str(LIBRARY),
    XDG_CACHE_HOME=str(BUILD / "user-cache"),
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    NO_GCE_CHECK="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    LMCACHE_TRACK_USAGE="false",
    OTEL_SDK_DISABLED="true",
)
