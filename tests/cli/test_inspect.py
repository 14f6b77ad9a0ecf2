import numpy as np
import pytest

import irc
from irc.npu.registers import BY_NAME
from tests.commands import command
from tests.reference_data import SHARED, needs_shared

TWO = """graph two(x: float16[1, 32, 3, 9, 10] NCDHW) {
  w = Const(seed=1) : float16[16, 32, 1, 3, 2] NCDHW
  c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
  y = Tanh(c)
  return c, y
}"""


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(TWO, "a.npu")


def saved(text, path):
    program = irc.compile(irc.parse(text, "two.ir"))
    program.save(path)
    return program


def test_summary_layers_and_a_first_task():
    out = command("inspect", "a.npu").out
    for says in ("an estimated", "MAC use", "c, line 3", "convolution 3x2", "WEIGHT_KERNELS=16"):
        assert says in out
    assert "DECONV=0" not in out and "DECONV=0" in command("inspect", "a.npu", "--zeros").out


def test_the_rows_add_up_to_the_summary(program):
    found = command("inspect", "a.npu", "--json", "--task", "all").json
    for key in ("tasks", "mac_cycles", "traffic_bytes", "estimated_us"):
        total = sum(row[key] for row in found["layers"])
        assert total == pytest.approx(found["summary"][key], abs=0.5)
    words = [[int(write["word"], 16) for write in task["commands"]] for task in found["tasks"]]
    assert words == [task.words.tolist() for task in program.tasks]
    conv = next(row for row in found["layers"] if row["mac_cycles"])
    assert conv["mac_use"] == 1  # 32 channels by 16 kernels fill the array


def test_filters(program):
    by_layer = command("inspect", "a.npu", "--json", "--layer", "y").json["tasks"]
    assert [t["index"] for t in by_layer] == [i for i, t in enumerate(program.tasks) if t.op == "y"]
    by_number = command("inspect", "a.npu", "--json", "--task", "0,1-2").json["tasks"]
    assert [task["index"] for task in by_number] == [0, 1, 2]
    for flags in (["--task", 99], ["--task", "2-1"], ["--task", "x"], ["--layer", "absent"]):
        command("inspect", "a.npu", *flags, status=2)


def test_differences():
    saved(TWO, "same.npu")
    assert command("inspect", "a.npu", "same.npu", "--json").json["identical"]
    saved(TWO.replace("seed=1", "seed=2"), "weights.npu")
    found = command("inspect", "a.npu", "weights.npu", "--json").json
    assert [change["what"] for change in found["program"]] == ["digest of the weights"]
    saved(TWO.replace("1, 1, 1, 1, 1", "1, 1, 1, 2, 1"), "stride.npu")
    assert "CNA.CONV_CON3.CONV_Y_STRIDE: 1 -> 2" in command("inspect", "a.npu", "stride.npu").out


def test_a_dump_is_checked_and_compared(program):
    words = np.concatenate([task.words for task in program.tasks])
    words.tofile("good.bin")
    assert "no rule is broken" in command("inspect", "good.bin").out
    assert "identical" in command("inspect", "good.bin", "a.npu").out
    banks = BY_NAME["CNA.CBUF_CON0"]
    words[np.flatnonzero(words & 0xFFFF == banks.offset)[0]] = banks.word(
        banks.pack(DATA_BANK=9, WEIGHT_BANK=9)
    )
    words.tofile("bad.bin")
    err = command("inspect", "bad.bin", status=1).err
    assert "bad.bin: error[" in err and "task 0" in err and "BANK" in err
    (task,) = command("inspect", "good.bin", "bad.bin", "--json").json["tasks"]
    changed = {change["what"]: change["second"] for change in task["changes"]}
    assert changed == {"CNA.CBUF_CON0.DATA_BANK": 9, "CNA.CBUF_CON0.WEIGHT_BANK": 9}


@needs_shared
def test_the_streams_of_other_stacks():
    for path in sorted((SHARED / "rk3588" / "vectors").glob("*.npz"))[::4]:
        with np.load(path) as vector:
            count = len(vector["task_words"])
        found = command("inspect", path, "--json", "--task", "all", status=None).json
        assert len(found["tasks"]) == count
        assert not any("not understood" in task["does"] for task in found["tasks"]), path.name


def test_it_shows_interleaved_frames_and_values_that_are_written_in_place(tmp_path):
    pointwise = 'strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW"'
    graph = irc.parse(f"""graph g(x: float16[1, 32, 4, 8, 8] NCDHW) {{
        w = Const(seed=1) : float16[32, 32, 1, 1, 1] NCDHW
        a = Conv3D(x, w, {pointwise})  b = Conv3D(a, w, {pointwise})
        y = Concat(b, x, axis=1)
        return y
    }}""")
    irc.compile(graph).save(tmp_path / "g.npu")
    said = " ".join(command("inspect", tmp_path / "g.npu").out.split())
    assert "interleaved" in said and "in place" in said
