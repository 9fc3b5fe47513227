import ast
from pathlib import Path

import swin_mm

ORDER = """cli training inference visuals data heads backbones openmmlab weights ops
catalog registry palette files log errors"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_ops_need_no_openmmlab():
    layers, root = ORDER.split(), Path(swin_mm.__file__).parent
    for rank, layer in enumerate(layers):
        files = [*root.glob(f"{layer}.py"), *(root / layer).rglob("*.py")]
        assert files
        above = tuple(f"swin_mm.{name}." for name in layers[:rank]) + ("mm",) * (layer == "ops")
        assert [
            (p.name, name) for p in files for name in imports(p) if f"{name}.".startswith(above)
        ] == []
