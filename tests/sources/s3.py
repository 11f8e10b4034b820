"""An S3 server on this machine."""

from contextlib import contextmanager

from pyarrow import fs


@contextmanager
def local_s3(monkeypatch):
    """Yields a file system, and the options that lead a URI to it. Buckets last as long as the process."""
    from moto.server import ThreadedMotoServer

    for name, value in {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"127.0.0.1:{server.get_host_and_port()[1]}"
        s3 = fs.S3FileSystem(endpoint_override=endpoint, scheme="http", region="us-east-1", allow_bucket_creation=True)
        yield s3, f"?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    finally:
        server.stop()
