"""Files as people save them, constants from files, and the limits."""

import numpy as np
import pytest
import safetensors.numpy

import irc
from irc.data import limits
from tests.refusals import refusal, rules

CLEAN = """// Größe, 卷积
graph g(größe: float16[1, 2, 2, 2, 1] NDHWC) {
  w = Const(seed=1) : float16[1, 1, 1, 1, 2] DHWCN
  y = Conv3D(größe, w, strides=[1, 1, 1, 1, 1], padding="SAME")
  return y
}
"""
SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    **{name: CLEAN.encode(name) for name in ("utf-32", "utf-32-le", "utf-32-be")},
    **{f"marked {name}": f"\ufeff{CLEAN}".encode(name) for name in ("utf-16-be", "utf-32-be")},
    "half a pair in a comment": f"// \ud83d\n{CLEAN}".encode("utf-16", "surrogatepass"),
    "marked, with a legacy comment": CLEAN.encode("utf-8-sig") + "// Größe".encode("cp1252"),
    "legacy comment": "// 卷积\n".encode("gbk") + CLEAN.encode(),
    "no last newline": (CLEAN + "// end").encode(),
    **{
        f"{old!r} as {new!r}": CLEAN.replace(old, new).encode()
        for old, new in [
            *(("\n", "\r\n"), ("\n", "\r"), (" ", "\t"), (" ", "\u00a0"), ("//", "#"), ('"', "'")),
            *(("float16", "fp16"), ("float16", "DT_FLOAT16"), ("NDHWC", "ndhwc")),
            ("DHWCN", "FORMAT_DHWCN"),
        ]
    },
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_graph(way, tmp_path):
    path = tmp_path / "my model.ir"
    path.write_bytes(SAVED[way])
    assert irc.load(path) == irc.parse(CLEAN)


@pytest.mark.parametrize(
    "content", [CLEAN.encode("gb18030"), CLEAN[12:].encode("cp1252"), bytes(64)]
)
def test_a_file_that_cannot_be_decoded_is_not_guessed_at(content, tmp_path):
    (tmp_path / "g.ir").write_bytes(content)
    assert rules(irc.load, tmp_path / "g.ir") == ["encoding"]


def test_a_missing_file_and_a_folder(tmp_path):
    assert rules(irc.load, tmp_path / "absent.ir") == rules(irc.load, tmp_path) == ["file-read"]


def constant(arguments, type=""):
    return f"graph g() {{ y = Const({arguments}) {type and ':'} {type} return y }}"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my weights").mkdir()
    row = np.array([1, 2, 3], np.float32)
    np.save(tmp_path / "my weights" / "w.npy", row)
    np.savez(tmp_path / "w.npz", w=row, other=row * 2)
    safetensors.numpy.save_file({"w": row}, tmp_path / "w.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        'file="my weights/w.npy"',
        r'file="my weights\w.npy"',
        'file="w.npz", key="w"',
        'file="w.safetensors", key="w"',
    ],
)
def test_files_are_relative_to_the_text_and_print_for_any_folder(arguments, folder):
    (folder / "g.ir").write_text(constant(arguments, "float16[3]"))
    graph = irc.parse(str(irc.load(folder / "g.ir")))
    np.testing.assert_array_equal(irc.evaluate(graph, {})["y"], np.float16([1, 2, 3]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "type", "rule"),
    [
        ('file="w.npz"', "float16[3]", "file-key"),
        ('file="w.npz", key="ww"', "float16[3]", "file-key"),
        ('file="w.npz", key="w"', "float16[1, 3]", "const-shape"),
        ('file="w.npz", key="w"', "int8[3]", "const-dtype"),
        ("value=[1, 2]", "int8[3]", "const-shape"),
        ("value=[[1], [2, 3]]", "int8[2, 2]", "const-shape"),
        ("value=128", "int8[3]", "const-range"),
        ("value=1.5", "int8[3]", "const-dtype"),
        ("value=1e5", "float16[3]", "const-range"),
        ('value="one"', "float16[3]", "const-dtype"),
        ("value=1, seed=1", "int8[3]", "const-form"),
        ("", "int8[3]", "const-form"),
        ("seed=1", "", "const-type"),
        ("seed=1", "int8[-1]", "const-type"),
        ("seed=-1", "int8[3]", "const-seed"),
        ("seed=1.0", "int8[3]", "attribute-type"),
        ("sede=1", "int8[3]", "unknown-attribute"),
        ('base64="AA=="', "int8[3]", "const-shape"),
        ('base64="?"', "int8[3]", "attribute-type"),
        ("seed=1", "int8[1000000, 1000000]", "tensor-too-large"),
        ("value=0", f"int8[0, {1 << 62}, {1 << 62}]", "tensor-too-large"),
    ],
)
def test_bad_constants(arguments, type, rule, folder):
    [diagnostic] = refusal(irc.parse, constant(arguments, type), folder / "g.ir")
    assert (diagnostic.rule, diagnostic.line) == (rule, 1)


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "g.ir").open("wb") as stream:
        stream.truncate(limits.MAX_SOURCE_BYTES + 1)
    assert rules(irc.load, tmp_path / "g.ir") == ["file-too-large"]


def test_the_nesting_limit():
    def nested(depth):
        return constant(f"value={'[' * depth}1{']' * depth}")

    assert irc.parse(nested(limits.MAX_NESTING)).outputs["y"].rank == limits.MAX_NESTING
    assert rules(irc.parse, nested(limits.MAX_NESTING + 1)) == ["too-deep"]
    assert rules(irc.parse, nested(100_000)) == ["too-deep"]


def test_the_node_limit_counts_statements_and_not_comments():
    text = "graph g(x: int8[1]) {\n%s return x }"
    assert rules(irc.parse, text % ("y = Relu(x)\n" * (limits.MAX_NODES + 1))) == ["too-many-nodes"]
    assert len(irc.parse(text % f"// {'(' * 2 * limits.MAX_NODES}\n")) == 1
