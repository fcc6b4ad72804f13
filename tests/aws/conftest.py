import pytest

from support.aws import Aws
from support.kv import Kv


@pytest.fixture
def setenv(monkeypatch):
    """Sets variables for this test. None removes one."""

    def setenv(**variables):
        for name, value in variables.items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, str(value))

    return setenv


@pytest.fixture
def aws(minio, setenv):
    """The mock, with every way to AWS pointed at it."""
    with Aws(minio) as aws:
        setenv(
            AWS_ENDPOINT_URL_S3=aws.endpoint,
            AWS_ENDPOINT_URL_STS=f"{aws.endpoint}/sts",
            AWS_EC2_METADATA_SERVICE_ENDPOINT=aws.endpoint,
            ALL_PROXY=aws.endpoint,
        )
        yield aws


@pytest.fixture
def aws_hosts(aws, setenv):
    """Options with which Ferry uses AWS's own host names, and the mock answers as their proxy."""
    setenv(AWS_ENDPOINT_URL_S3=None)
    return aws.issue("user").options | {"tls": "false", "proxy": aws.endpoint}


@pytest.fixture
def open_kv(runtime):
    """Opens a handle whose every call is one request, and whose retries are quick."""
    plain = {"hedge": "false", "size_cache_entries": 0, "retry_delay": "1ms", "part_size": "5MiB"}
    return lambda url="s3://bucket", **options: Kv(runtime, url, **(plain | options))


@pytest.fixture
def aws_file(tmp_path, setenv):
    """Writes ~/.aws/config or ~/.aws/credentials."""
    setenv(HOME=tmp_path, AWS_CONFIG_FILE=None, AWS_SHARED_CREDENTIALS_FILE=None)
    (tmp_path / ".aws").mkdir()
    return lambda name, text: (tmp_path / ".aws" / name).write_text(text)
