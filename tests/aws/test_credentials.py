"""Where credentials come from."""

import json
from pathlib import Path

import pytest

from support.abi import FerryError, captured_log
from support.aws import ROLE
from support.processes import eventually, free_port
from support.proxy import Reply


@pytest.fixture
def signer(aws, open_kv):
    """Who a new handle turns out to be."""

    def signer(**options):
        open_kv(**options).put({"k": b"v"}).ok()
        return aws.served[-1].keys.owner

    return signer


@pytest.fixture
def failure(open_kv):
    def failure(**options):
        request = open_kv(**options).exists("k")
        return f"{request.wait()}: {request.errors[0]}"

    return failure


@pytest.fixture
def token_file(aws, tmp_path):
    (tmp_path / "token").write_text(f"{aws.web_token}\n")
    return tmp_path / "token"


def test_each_source_outranks_those_after_it(aws, signer, setenv, aws_file, token_file):
    setenv(AWS_EC2_METADATA_DISABLED=None)
    assert signer() == "instance"
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{aws.endpoint}/agent", AWS_CONTAINER_AUTHORIZATION_TOKEN="first-token")
    assert signer() == "container"
    aws_file("config", f"[default]\n{aws.issue('config').settings}[profile other]\n{aws.issue('other').settings}")
    assert signer() == "config"
    aws_file("credentials", f"[default]\n{aws.issue('credentials').settings}")
    assert signer() == "credentials"
    setenv(AWS_PROFILE="other")
    assert signer() == "other"
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=token_file, AWS_ROLE_ARN=f"{ROLE}pod", AWS_ROLE_SESSION_NAME="pod-7")
    assert (signer(), aws.sts_calls[0]["RoleSessionName"]) == ("pod", "pod-7")
    setenv(**aws.issue("variables").variables)
    assert signer() == "variables"
    assert signer(profile="default") == "credentials"
    assert signer(profile="default", **aws.issue("options").options) == "options"


def test_roles_are_assumed_in_a_chain(aws, signer, aws_file):
    aws_file("credentials", f"[base]\n{aws.issue('user').settings}")
    aws_file(
        "config",
        f"""[profile inner]
        role_arn = {ROLE}inner
        source_profile = base
        [profile outer]
        role_arn = {ROLE}outer
        source_profile = inner
        external_id = a+b=c
        role_session_name = serving
        duration_seconds = 900""",
    )
    assert signer(profile="outer") == "outer"
    inner, outer = aws.sts_calls
    assert (inner["caller"], inner["RoleSessionName"], outer["caller"]) == ("user", "ferry", "inner")
    assert (outer["ExternalId"], outer["RoleSessionName"], outer["DurationSeconds"]) == ("a+b=c", "serving", "900")


@pytest.mark.parametrize(
    ("setting", "caller"),
    [
        ("credential_source = Environment", "variables"),
        ("credential_source = EcsContainer", "container"),
        ("credential_source = Ec2InstanceMetadata", "instance"),
        ("source_profile = p", "itself"),
        ("web_identity_token_file = {}", None),
    ],
)
def test_a_role_takes_any_source(aws, signer, setenv, aws_file, token_file, setting, caller):
    setenv(AWS_EC2_METADATA_DISABLED=None, **aws.issue("variables").variables)
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{aws.endpoint}/agent", AWS_CONTAINER_AUTHORIZATION_TOKEN="first-token")
    aws_file("config", f"[profile p]\nrole_arn = {ROLE}r\n{setting.format(token_file)}\n{aws.issue('itself').settings}")
    assert (signer(profile="p"), [call.get("caller") for call in aws.sts_calls]) == ("r", [caller])


def test_a_profile_can_run_a_program(aws, signer, aws_file, tmp_path):
    output = tmp_path / "the keys.json"
    output.write_text(json.dumps({"Version": 1} | aws.issue("program", temporary=True).fields("SessionToken")))
    aws_file("config", f'[default]\ncredential_process = cat "{output}"')
    assert signer() == "program"


def test_single_sign_on_goes_through_the_aws_cli(aws, signer, failure, aws_file, setenv, tmp_path):
    aws_file("config", "[profile my team]\nsso_session = work\nsso_account_id = 1\nsso_role_name = r")
    setenv(PATH=tmp_path)
    assert "single sign-on needs the AWS CLI" in failure(profile="my team")
    aws_file("credentials", f"[my team]\n{aws.issue('exported').settings}")
    assert signer(profile="my team") == "exported"
    printed = json.dumps({"Version": 1} | aws.issue("signed in", temporary=True).fields("SessionToken"))
    expected = '"$1 $2" = "configure export-credentials" -a "$4" = "--profile=my team"'
    (tmp_path / "aws").write_text(f"#!/bin/sh\ntest {expected} && echo '{printed}'")
    (tmp_path / "aws").chmod(0o755)
    assert signer(profile="my team") == "signed in"


@pytest.mark.parametrize("role", ["arn:aws:iam:::role/ceph", "arn:minio:iam:::role/any"])
def test_a_role_is_assumed_on_a_real_minio(open_kv, minio, bucket, aws_file, role):
    keys = "".join(f"aws_{name} = {minio.options[name]}\n" for name in ["access_key_id", "secret_access_key"])
    aws_file(
        "config", f"[default]\nrole_arn = {role}\nsource_profile = default\nendpoint_url = {minio.endpoint}\n{keys}"
    )
    with captured_log() as log:
        open_kv(f"s3://{bucket}").put({"k": b"v"}).ok()
    assert "credentials from profile 'default'" in "".join(log)


def test_an_identity_provider_that_is_down_for_a_moment_is_waited_for(aws, signer, setenv, token_file):
    document = b"<ErrorResponse><Error><Code>IDPCommunicationError</Code></Error></ErrorResponse>"
    aws.before = lambda it: it.path.startswith("/sts") and it.number == 0 and it.send(Reply(400, body=document))
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=token_file, AWS_ROLE_ARN=f"{ROLE}pod")
    assert signer(retry_delay="200ms", max_attempts=20) == "pod"


@pytest.mark.parametrize("has_keys", [False, True])
def test_an_instance_with_no_region_set_uses_its_own(aws, aws_hosts, open_kv, setenv, has_keys):
    aws.region = "eu-west-1"
    aws.before = lambda exchange: "us-east-1" in exchange.headers["host"] and exchange.reset()
    setenv(AWS_EC2_METADATA_DISABLED=None)
    open_kv(**{name: value for name, value in aws_hosts.items() if has_keys or "key" not in name}).put({"k": b"v"}).ok()
    assert sum("us-east-1" in seen.headers["host"] for seen in aws.seen) == has_keys


def test_close_ends_a_program_that_hangs(aws, open_kv, aws_file, tmp_path):
    pid_file = tmp_path / "pid"
    aws_file("config", f'[default]\ncredential_process = sh -c "echo $$ > {pid_file}; exec sleep 600"')
    kv = open_kv()
    request = kv.exists("k")
    pid = eventually(lambda: pid_file.exists() and pid_file.read_text().strip())
    assert (kv.close(), request.wait()) == ("OK", "CANCELLED")
    eventually(lambda: not Path("/proc", pid).exists())


@pytest.mark.parametrize("owner", ["pod", "container"])
def test_a_token_file_is_read_again_for_each_renewal(aws, open_kv, setenv, token_file, owner):
    if owner == "pod":
        setenv(AWS_WEB_IDENTITY_TOKEN_FILE=token_file, AWS_ROLE_ARN=f"{ROLE}pod")
    else:
        setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{aws.endpoint}/agent", AWS_CONTAINER_AUTHORIZATION_TOKEN="old")
        setenv(AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token_file)
    kv = open_kv()
    kv.put({"k": b"v"}).ok()
    aws.web_token = aws.agent_token = "second-token"
    token_file.write_text("second-token")
    aws.expire(owner)
    assert (kv.read("k", 1), aws.issued_to(owner)) == (b"v", 2)


def test_keys_that_are_rotated_in_their_file_are_picked_up(aws, open_kv, aws_file):
    aws_file("credentials", f"[default]\n{aws.issue('old').settings}")
    kv = open_kv()
    kv.put({"k": b"v"}).ok()
    aws.keys.clear()
    aws_file("credentials", f"[default]\n{aws.issue('new').settings}")
    assert (kv.read("k", 1), aws.served[-1].keys.owner) == (b"v", "new")


def test_having_none_names_every_source(aws, failure, setenv):
    sources = ["options", "callback", "AWS_ACCESS_KEY_ID", "WEB_IDENTITY", "profile 'default'", "container", "instance"]
    text = failure()
    assert text.startswith("DENIED") and "AWS_EC2_METADATA_DISABLED" in text and "anonymous@" in text
    assert [source for source in sources if source not in text] == []
    assert aws.seen == []
    setenv(AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://127.0.0.1:{free_port()}", AWS_EC2_METADATA_DISABLED=None)
    text = failure()
    assert text.startswith("DENIED") and "instance metadata (cannot connect to 127.0.0.1" in text


def test_a_source_that_fails_is_not_passed_over_and_shows_no_secret(aws, failure, setenv, token_file):
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=token_file, AWS_ROLE_ARN=f"{ROLE}pod", AWS_EC2_METADATA_DISABLED=None)
    aws.web_token = "another"
    with captured_log() as lines:
        text = failure()
    assert text.startswith("DENIED") and f"AWS_WEB_IDENTITY_TOKEN_FILE: assuming {ROLE}pod: InvalidIdentity" in text
    assert "first-token" not in "".join([text, *lines])
    token_file.write_text("\n")
    assert f"{token_file}: the file is empty" in failure()
    token_file.unlink()
    assert f"{token_file}: No such file" in failure()
    assert aws.issued_to("instance") == 0


@pytest.mark.parametrize(
    ("settings", "status", "cause"),
    [
        (f"role_arn = {ROLE}r\nsource_profile = default", "INVALID", "never ends: default, default"),
        (f"role_arn = {ROLE}r\nsource_profile = gone", "INVALID", "no profile 'gone' in /"),
        (f"role_arn = {ROLE}r", "INVALID", "exactly one of source_profile and credential_source"),
        (f"role_arn = {ROLE}r\ncredential_source = Ec2", "INVALID", "must be Environment"),
        (f"role_arn = {ROLE}r\ncredential_source = Environment", "DENIED", "'Environment': it has no credentials"),
        (f"role_arn = {ROLE}r\nsource_profile = a\nmfa_serial = m", "UNSUPPORTED", "MFA"),
        ("credential_process = sh -c 'echo", "INVALID", "quote that is not closed"),
        ("credential_process = echo {}", "DENIED", "did not print JSON"),
        ("aws_access_key_id = AKIA", "INVALID", "must be given together"),
        ("credential_process = false", "DENIED", "failed with status 1"),
        ("credential_process = /no/such/program", "DENIED", "cannot run /no/such/program"),
    ],
)
def test_a_bad_profile_says_what_is_wrong(aws, failure, aws_file, settings, status, cause):
    aws_file("config", f"[default]\n{settings}")
    text = failure()
    assert text.startswith(status) and cause in text


def test_a_profile_that_is_named_must_exist(aws, open_kv, failure, setenv):
    with pytest.raises(FerryError, match="INVALID: .*no profile 'typo'"):
        open_kv(profile="typo")
    setenv(AWS_PROFILE="typo")
    assert "no profile 'typo'" in failure()


def test_sts_is_regional_and_goes_through_the_proxy(aws, failure, setenv, token_file):
    setenv(AWS_WEB_IDENTITY_TOKEN_FILE=token_file, AWS_ROLE_ARN=f"{ROLE}pod")
    setenv(AWS_ENDPOINT_URL_STS=None, AWS_DEFAULT_REGION="eu-west-1")
    assert "the proxy refused with HTTP 403" in failure(proxy=aws.endpoint)
    assert [(seen.method, seen.path) for seen in aws.seen] == [("CONNECT", "sts.eu-west-1.amazonaws.com:443")]


def test_metadata_services_never_go_through_a_proxy(aws, signer, setenv):
    # 127.1 is loopback, but only to the resolver.
    setenv(ALL_PROXY=f"http://127.0.0.1:{free_port()}", AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://127.1:{aws.port}/")
    setenv(AWS_EC2_METADATA_DISABLED=None)
    assert signer() == "instance"
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{aws.endpoint}/agent", AWS_CONTAINER_AUTHORIZATION_TOKEN="first-token")
    assert signer() == "container"
