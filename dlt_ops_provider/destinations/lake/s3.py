"""A dataset in S3, through dlt's own `s3fs`, so that its credentials and options apply."""

import uuid
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from fsspec.asyn import sync
from pyarrow.fs import FSSpecHandler, PyFileSystem

from dlt_ops_provider.destinations.lake.bucket import OURS, Bucket, Content, Entry
from dlt_ops_provider.errors import ConfigError, DestinationCapabilityError

_PAGE = 1000
_WRITE_ATTEMPTS = 5
_CONFLICTS = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}


class S3Bucket(Bucket):
    """Conditions are S3's own: `If-Match` and `If-None-Match`."""

    def __init__(self, root: str, s3fs: Any) -> None:
        super().__init__(root, PyFileSystem(FSSpecHandler(s3fs)))
        self._fs = s3fs
        self._bucket, _, self._prefix = self.root.partition("/")
        self._unquotes_etags = False

    def list(self, prefix: str, limit: int | None = None) -> dict[str, Entry]:
        found, rest = {}, dict[str, str]()
        while True:
            page = self._call("list_objects_v2", Prefix=self._prefix + prefix, MaxKeys=limit or _PAGE, **rest)
            for each in page.get("Contents", ()):
                if not each["Key"].endswith("/"):
                    found[each["Key"].removeprefix(self._prefix)] = Entry(each["ETag"], each["Size"])
            if not page.get("IsTruncated") or (limit and len(found) >= limit):
                return found
            rest = {"ContinuationToken": page["NextContinuationToken"]}

    def read(self, key: str) -> Content | None:
        try:
            answer = self._call("get_object", Key=self._prefix + key)
        except FileNotFoundError:
            return None
        date = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
        now = parsedate_to_datetime(date) if date else datetime.now(UTC)
        return Content(sync(self._fs.loop, answer["Body"].read), answer["ETag"], now)

    def write(self, key: str, data: bytes, *, over: str | None) -> bool:
        # One refusal proves nothing against the store: rivals may have changed the file, and changed it back.
        for _ in range(_WRITE_ATTEMPTS):
            refusal = self._put_if(key, data, over.strip('"') if over and self._unquotes_etags else over)
            if not refusal:
                return True
            found = self.read(key)
            if found and found.data == data:  # a request whose answer was lost is resent, and meets its own write
                return True
            if refusal != "PreconditionFailed" or over != (found.version if found else None):
                return False
            self._unquotes_etags = self._needs_unquoted_etags()
        raise DestinationCapabilityError(
            f"the store at {self.root} refuses to write {key} although its {'If-Match' if over else 'If-None-Match'} "
            "condition is met. Upgrade it to a version that has conditional writes"
        )

    def put(self, key: str, data: bytes) -> None:
        self._fs.pipe_file(self.root + key, data)

    def upload(self, file: Path, key: str) -> None:
        self._fs.put_file(str(file), self.root + key)

    def copy(self, key: str, to: str) -> None:
        self._fs.cp_file(self.root + key, self.root + to)

    def delete(self, keys: Collection[str]) -> None:
        objects = [{"Key": self._prefix + key} for key in keys]
        for start in range(0, len(objects), _PAGE):
            answer = self._call("delete_objects", Delete={"Objects": objects[start : start + _PAGE], "Quiet": True})
            if errors := answer.get("Errors"):
                raise PermissionError(f"cannot delete s3://{self._bucket}/{errors[0]['Key']}: {errors[0]['Message']}")

    def local(self, keys: Sequence[str], folder: Path) -> Sequence[Path]:
        paths = [folder / f"{uuid.uuid4().hex}{''.join(Path(key).suffixes[-2:])}" for key in keys]
        if keys:
            self._fs.get([self.root + key for key in keys], list(map(str, paths)))
        return paths

    def _put_if(self, key: str, data: bytes, etag: str | None) -> object:
        """The store's error code if it refuses the condition, or else None."""
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        try:
            self._call("put_object", Key=self._prefix + key, Body=data, **condition)
        except OSError as error:
            if _code(error) not in _CONFLICTS:
                raise
            return _code(error)
        return None

    def _needs_unquoted_etags(self) -> bool:
        """Some Ceph gateways match an ETag only without its quotes. Such a store must still refuse a wrong one."""
        probe = f"{OURS}/probe-{uuid.uuid4().hex}"
        etag = self._call("put_object", Key=self._prefix + probe, Body=b"")["ETag"]
        try:
            quoted, wrong, unquoted = (not self._put_if(probe, b"", each) for each in (etag, "0", etag.strip('"')))
        finally:
            self.delete([probe])
        return unquoted and not quoted and not wrong

    def _call(self, method: str, **arguments: Any) -> Any:
        try:
            return self._fs.call_s3(method, Bucket=self._bucket, **arguments)
        except FileNotFoundError as error:
            if _code(error) == "NoSuchBucket":
                raise ConfigError(f"there is no bucket {self._bucket!r}; create it, or correct bucket_url") from None
            raise


def _code(error: OSError) -> object:
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
