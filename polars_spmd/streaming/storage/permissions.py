"""Gives new files the access that plain Polars would, and work folders no more than that."""

import os
import shutil
import stat
from contextlib import suppress
from typing import NamedTuple

_ACCESS_ACL = "system.posix_acl_access"
_DEFAULT_ACL = "system.posix_acl_default"


class Access(NamedTuple):
    """Who may use a folder, and what it hands on to the files that are made in it."""

    device: int
    mode: int
    group: int
    acl: bytes | None
    default_acl: bytes | None

    @classmethod
    def of(cls, folder: str) -> "Access":
        status = os.stat(folder)
        acls = _acl(folder, _ACCESS_ACL), _acl(folder, _DEFAULT_ACL)
        return cls(status.st_dev, stat.S_IMODE(status.st_mode), status.st_gid, *acls)

    def can_stage_in(self, other: "Access") -> bool:
        """Whether files that are made in `other` can move here, and are as private there."""
        shuts_out = other.mode & ~self.mode & 0o055
        hands_on_alike = not (self.mode ^ other.mode) & stat.S_ISGID
        return hands_on_alike and not shuts_out and self._replace(mode=other.mode) == other


def share_like(work: str, folder: str, *, with_readers: bool = False) -> None:
    """Open a private folder to those who may write `folder`, since they may have to recover it."""
    access = Access.of(folder)
    mode = access.mode | stat.S_IRWXU
    for shift in (3, 0):
        if with_readers:
            mode |= (mode >> shift & 0o1) << shift + 2
        elif mode >> shift & 0o7 != 0o7 or mode & stat.S_ISVTX:
            mode &= ~(0o7 << shift)
    with suppress(OSError):  # Some file systems have no modes.
        try:
            if os.stat(work).st_gid != access.group or not _is_member(access.group):
                os.chown(work, -1, access.group)
        except OSError:
            mode &= ~stat.S_IRWXG
        # Only a member of the group can change the mode and keep the setgid bit.
        if with_readers or _is_member(access.group):
            _set_acl(work, access.acl)
            os.chmod(work, mode)


def copy_access(old: str, new: str) -> bool:
    """Give `new` the owner, mode and ACL of `old`. If that is not allowed, make it private."""
    wanted, found = os.stat(old), os.stat(new)
    try:
        if (wanted.st_uid, wanted.st_gid) != (found.st_uid, found.st_gid):
            os.chown(new, wanted.st_uid, wanted.st_gid)
        _set_acl(new, _acl(old, _ACCESS_ACL))
        shutil.copystat(old, new)
        os.utime(new)
    except OSError:
        with suppress(OSError):
            os.chmod(new, 0o600)
        return False
    return True


def keep_as_private(old: str, new: str) -> None:
    """Give `new` the access of `old`, if that is more private than its folder would have it."""
    earlier, folder = os.stat(old), Access.of(os.path.dirname(old))
    is_stricter = os.stat(new).st_mode & ~earlier.st_mode & (stat.S_IRGRP | stat.S_IROTH)
    hands_on = folder.mode & stat.S_ISGID or folder.default_acl
    if is_stricter or not (earlier.st_mode & stat.S_IROTH or hands_on):
        copy_access(old, new)


def check_writable(path: str) -> None:
    """Raise what opening an existing file for writing would, and change nothing."""
    if os.path.isfile(path) or os.path.isdir(path):
        os.close(os.open(path, os.O_WRONLY))


def _is_member(group: int) -> bool:
    return os.geteuid() == 0 or group in (os.getegid(), *os.getgroups())


def _acl(path: str, kind: str) -> bytes | None:
    try:
        return os.getxattr(path, kind)
    except (OSError, AttributeError):  # There is none, or the system has none.
        return None


def _set_acl(path: str, acl: bytes | None) -> None:
    if acl is not None:
        os.setxattr(path, _ACCESS_ACL, acl)
    elif _acl(path, _ACCESS_ACL) is not None:
        os.removexattr(path, _ACCESS_ACL)
