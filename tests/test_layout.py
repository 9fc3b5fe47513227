import ast
from graphlib import TopologicalSorter
from pathlib import Path

import swin_mm

ORDER = """cli api checking finetune engine evaluation inference visuals models data heads backbones
openmmlab weights ops catalog config_parts registry printout palette files log errors"""
ROOT = Path(swin_mm.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(path):
    """Also those inside functions, and those for annotations alone."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_imports_point_down_and_ops_need_no_openmmlab():
    layers = ORDER.split()
    assert {name.split(".")[1] for name in FILES if "." in name} == {*layers, "__main__"}
    for rank, layer in enumerate(layers):
        files = [*ROOT.glob(f"{layer}.py"), *(ROOT / layer).rglob("*.py")]
        above = tuple(f"swin_mm.{name}." for name in layers[:rank]) + ("mm",) * (layer == "ops")
        assert [
            (p.name, name) for p in files for name in imports(p) if f"{name}.".startswith(above)
        ] == []


def test_no_files_import_each_other_in_a_circle():
    graph = {name: FILES.keys() & set(imports(path)) - {name} for name, path in FILES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)
