import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


def test_the_pages_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    model, flash = {}, {}
    for block, names in zip(blocks, (model, flash), strict=True):
        exec(block, names)
    assert model["model"].config._attn_implementation == "attnkit"
    assert flash["out"].shape == flash["q"].shape
