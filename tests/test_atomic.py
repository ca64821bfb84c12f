import pytest

from mlx_hyds.atomic import atomic_write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(("private", "mode"), [(False, 0o640), (True, 0o600)])
def test_a_symlink_is_followed_and_permissions_never_widen(tmp_path, private, mode):
    (target := tmp_path / "target").touch()
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    with atomic_write(link, private=private) as stream:
        stream.write(b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", mode)


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(OSError, match="absent/file"), atomic_write(tmp_path / "absent/file"):
        pass
