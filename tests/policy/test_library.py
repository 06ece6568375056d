"""Names, paths and `extends`."""

from pathlib import Path

import pytest

import attnkit
from attnkit import InputError, PolicyError, load_policy


def heights(policy):
    return [dict(rule.knobs)["block_m"] for rule in load_policy(policy).rules]


def test_extends_follows_own_rules_and_is_relative_to_the_file(write, tmp_path):
    (tmp_path / "shared").mkdir()
    write("- set: {block_m: 3}", "shared/root.yaml")
    write("- set: {block_m: 2}", "shared/base.yaml", head="extends: root.yaml\n")
    head = "extends: [shared/base.yaml, blockm64, shared/root.yaml]\n"
    assert heights(write("- set: {block_m: 1}", head=head)) == [1, 2, 3, 64]


def test_a_cycle_is_named(write):
    write("- prefer: sdpa", "b.yaml", head="extends: ./a.yaml\n")
    with pytest.raises(
        PolicyError, match=r"b\.yaml:2: extends: a cycle: .*a\.yaml -> .*b\.yaml ->"
    ):
        load_policy(write("- prefer: sdpa", "a.yaml", head="extends: b.yaml\n"))


def test_an_endless_chain_is_refused(write):
    for number in range(40):
        path = write("- prefer: sdpa", f"{number + 1}.yaml", head=f"extends: {number}.yaml\n")
    with pytest.raises(PolicyError, match="more than 32 files"):
        load_policy(path)


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        ("defualt", "Did you mean 'default'"),
        ("gone.yaml", "no policy file"),
        ('"\\0"', "path|name"),
    ],
)
def test_a_missing_base_is_named(write, base, cause):
    with pytest.raises(PolicyError, match=f"yaml:2: extends: .*({cause})"):
        load_policy(write("- prefer: sdpa", head=f"extends: {base}\n"))


def test_bad_names_and_paths(tmp_path):
    for name, cause in [
        ("blockm65", "Did you mean 'blockm64'"),
        ("no_prefetch", "Did you mean 'no-prefetch'"),
        ("", "unknown policy"),
        (tmp_path, "cannot read the policy"),
        (tmp_path / "gone", "no policy file"),
        ("x" * 5000 + ".yaml", "no policy file"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            load_policy(name)
    with pytest.raises(InputError, match="policy is 3"):
        load_policy(3)


def test_a_name_is_built_in_and_a_path_is_a_file(write, tmp_path, monkeypatch):
    write("- set: {block_m: 1}", "blockm64")
    monkeypatch.chdir(tmp_path)
    assert heights("BlockM64") == [64]
    assert heights("./blockm64") == heights(Path("blockm64")) == [1]


def test_loading_reads_the_file_as_it_is_now(write):
    path = write("- set: {block_m: 1}", "mine.yaml")
    first = load_policy(path)
    assert load_policy(path) is first is load_policy(first)
    write("- set: {block_m: 2}", "mine.yaml")
    assert (heights(first), heights(path)) == ([1], [2])
    assert isinstance(first, attnkit.Policy)
