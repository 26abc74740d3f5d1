"""Folders and URIs as text, and single files. Nothing here opens a bucket."""

import pytest

import xrt
from xrt.results.folder import write_file
from xrt.results.locations import child, split, with_keys_of, without_keys

pytestmark = pytest.mark.any_jax

QUERY = "?endpoint_override=http://127.0.0.1:1&scheme=http"


@pytest.mark.parametrize(
    ("location", "name", "joined"),
    [
        ("/a/b/", "c/d.csv", "/a/b/c/d.csv"),
        ("gs://bucket", "d.csv", "gs://bucket/d.csv"),
        (f"s3://bucket/é #1/{QUERY}", "c/d.csv", f"s3://bucket/é #1/c/d.csv{QUERY}"),
        (f"s3://KEY:a/b?c@bucket{QUERY}", "50%?.csv", f"s3://KEY:a/b?c@bucket/50%25%3F.csv{QUERY}"),
    ],
)
def test_a_name_is_joined_before_the_query_and_split_off_again(location, name, joined):
    assert child(location, name) == joined
    assert split(joined)[1] == name.rpartition("/")[2]
    assert child(*split(joined)) == joined


@pytest.mark.parametrize("keys", ["KEY:plain@", "KEY:a/b+c@", "KEY:7/b@", "KEY:a@b@", "me@org:a b@", ""])
@pytest.mark.parametrize("rest", ["bucket", "bucket/12:30@night", f"bucket/a{QUERY}", f"bucket{QUERY}"])
def test_keys_are_left_out_and_nothing_else(keys, rest):
    assert without_keys(f"s3://{keys}{rest}") == f"s3://{rest}"


def test_what_holds_no_secret_is_shown_as_it_is():
    for location in ("gs://anonymous@bucket/a", "runs/a:b@c", "file:///a:b@c"):
        assert without_keys(location) == location


def test_keys_are_lent_only_to_the_same_server():
    lender = f"s3://KEY:a/b@bucket/new{QUERY}"
    assert with_keys_of(lender, f"s3://other/old{QUERY}") == f"s3://KEY:a/b@other/old{QUERY}"
    for location in ("s3://other/old", f"gs://other/old{QUERY}", f"s3://OWN:c@other/old{QUERY}", "runs/old"):
        assert with_keys_of(lender, location) == location


@pytest.mark.parametrize("form", [str, lambda path: path.as_uri()], ids=["path", "uri"])
def test_a_file_is_written_with_its_folders(tmp_path, form):
    for contents in (b"first", b"second"):
        write_file(child(form(tmp_path), "a/b/50%.csv"), contents)
    assert [(path.name, path.read_bytes()) for path in (tmp_path / "a/b").iterdir()] == [
        ("50%.csv", b"second")
    ]
    for folder in (form(tmp_path / "a"), form(tmp_path / "new") + "/"):
        with pytest.raises(xrt.InputError, match="found the folder"):
            write_file(folder, b"")
