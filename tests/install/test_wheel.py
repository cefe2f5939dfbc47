"""The built wheel, with no extras, outside the checkout. `python -m scripts.installs` tries the other ways."""

import zipfile

import pytest

from scripts.installs import ANYWHERE, ROOT, WITHOUT_EXTRAS, Place, wheel


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return wheel(tmp_path_factory.mktemp("wheel"))


def test_it_holds_every_file_of_the_package(built):
    files = (path for path in (ROOT / "src" / "ulpine").rglob("*") if path.is_file() and path.suffix != ".pyc")
    with zipfile.ZipFile(built) as archive:
        assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= set(archive.namelist())


def test_it_works_with_only_its_declared_dependencies(built, tmp_path):
    place = Place(tmp_path)
    place.install(built, "--constraints", ROOT / "constraints.txt")
    assert place.failures(*ANYWHERE, *WITHOUT_EXTRAS) == []
