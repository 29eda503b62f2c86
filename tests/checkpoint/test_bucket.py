"""The whole cycle against a gs:// URL, on an emulator of Cloud Storage on 127.0.0.1."""

from gcp_storage_emulator.server import create_server

from tests.checkpoint.bucket import environment
from tests.support import free_address, running


def test_a_run_in_a_bucket_resumes_prunes_and_has_one_writer(monkeypatch):
    host, port = (address := free_address()).split(":")
    for name, value in environment(address).items():
        monkeypatch.setenv(name, value)
    with (
        create_server(host, int(port), in_memory=True, default_bucket="bucket"),
        running(["-m", "tests.checkpoint.bucket"]) as (process,),
    ):
        errors = process.communicate(timeout=200)[1]
    assert process.returncode == 0, errors
